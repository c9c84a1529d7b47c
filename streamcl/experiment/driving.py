"""Taking a run to its end in a folder, with checkpoints on the way."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from streamcl.core.errors import DataError, SourceError
from streamcl.core.extras import import_extra
from streamcl.core.interrupts import stop_requests
from streamcl.experiment.config import CHECKPOINT, PLOT, RESULT
from streamcl.experiment.run import Run
from streamcl.recipes.catalog import PICTURED

SAVE_EVERY_SECONDS = 60
_LOGGED = ("accuracy", "mean_error", "classes", "steps", "flops")


def drive(
    run: Run, out: Path, tensorboard: bool, watch: Callable[[bool], None] = lambda evaluated: None
) -> None:
    """Advance until the end or a signal, since state is only whole between chunks. Then save."""
    written = RESULT, PLOT, *(f"{key}.png" for key in PICTURED)
    stale = [] if run.position else [out / name for name in written]

    def save() -> None:
        run.save(out / CHECKPOINT)
        while stale:  # They describe the run whose checkpoint was just replaced.
            stale.pop().unlink(missing_ok=True)

    saved_at, curve = time.monotonic(), run.evaluator.record.curve
    with stop_requests() as stop, ExitStack() as exits:
        board = exits.enter_context(closing(_board(run, out))) if tensorboard else None
        while not (run.finished or stop.is_set()):
            points = len(curve)
            try:
                run.advance()
            except (DataError, SourceError) as error:
                save()
                raise DataError(f"{error}. The run is saved: mend it, then --resume") from error
            if board and len(curve) > points:
                for name in filter(curve[-1].__contains__, _LOGGED):
                    board.add_scalar(name, curve[-1][name], curve[-1]["samples"])
            watch(len(curve) > points)
            if time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                save()
                saved_at = time.monotonic()
        save()


def _board(run: Run, out: Path) -> Any:
    import_extra("tensorboard", "tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    # Points past the checkpoint are measured again, so those of an earlier try are dropped.
    first = max(0, run.evaluator.record.position) + 1
    return SummaryWriter(str(out / "tensorboard"), purge_step=first, flush_secs=10)
