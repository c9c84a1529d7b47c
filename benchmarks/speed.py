"""streamcl's speed beside plain PyTorch and, if it is installed, Avalanche. Run it alone."""

import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import streamcl
from benchmarks import rivals, workloads
from benchmarks.harness import Measured, Request, Results
from benchmarks.turns import Contender, Timing, take_turns
from benchmarks.workloads import Bench

#: What `default` settles on at `cifar10-tiny`. The slots are for raw images.
TINY_ROWS, TINY_SLOTS, TINY_UPDATES_PER_SAMPLE = 32, 2396, 4246 / 50_000
SAMPLES_PER_UNIT = 100


def update(bench: Bench) -> Results:
    """One update of ResNet-32, batch 16."""
    plain, unfrozen, frozen = "Plain step", "al-sar, nothing frozen", "al-sar, 11 of 16 frozen"
    starts = {
        plain: partial(rivals.step, bench, "resnet32", 16),
        "al-sar": partial(workloads.updates, bench, None),
        unfrozen: partial(workloads.updates, bench, 0),
        frozen: partial(workloads.updates, bench, 11),
    }
    contenders = {name: Contender(start, 10, 50) for name, start in starts.items()}
    pairs = [("al-sar", plain), (unfrozen, plain), (frozen, unfrozen)]
    if find_spec("avalanche"):  # 250 updates fill its memory.
        contenders["Avalanche"] = Contender(partial(rivals.avalanche, bench, 16), 10, 260)
        pairs += [("al-sar", "Avalanche"), ("Avalanche", plain)]
    else:
        print("Avalanche is left out. To add it: pip install avalanche-lib\n")
    for method in ("al-sar", "default"):
        name = f"{method}, storing alone"
        contenders[name] = Contender(partial(workloads.storing, bench, method), 1000, 10_000)
    yield from report(take_turns(contenders, 20), pairs)


def stream(bench: Bench) -> Results:
    """default on the whole stream at cifar10-tiny, by the 100 samples."""
    rate = (TINY_UPDATES_PER_SAMPLE, SAMPLES_PER_UNIT)
    starts = {
        "default": partial(workloads.stream, bench, SAMPLES_PER_UNIT),
        "Plain loop": partial(rivals.replay, bench, TINY_ROWS, TINY_SLOTS, *rate),
        "Plain steps alone": partial(rivals.bare_stream, bench, TINY_ROWS, *rate),
    }
    turns = len(bench.train()[1]) // (5 * SAMPLES_PER_UNIT)
    timings = take_turns({name: Contender(start, 5, 0) for name, start in starts.items()}, turns)
    yield from report(timings, [("default", "Plain loop"), ("default", "Plain steps alone")])


def storage(bench: Bench) -> Results:
    """default at 200M FLOPs a sample, by the 100, on the first 10,000."""
    budget = streamcl.Budget("200M", "7.64MiB", exempt=["optimizer", "slot_metadata"])
    start = partial(workloads.stream, bench, SAMPLES_PER_UNIT, budget)
    names = ("compressed", "raw")
    contenders = {name: Contender(partial(start, storage=name), 5, 0) for name in names}
    yield from report(take_turns(contenders, 20), [names])


def evaluation(bench: Bench) -> Results:
    """Evaluating 1,024 test images."""
    contenders, pairs = {}, []
    for backbone, units in (("resnet32", 1), ("compact:16", 8)):
        ours, plain = f"{backbone}", f"Plain loop, {backbone}"
        for name, side in ((plain, rivals), (ours, workloads)):
            contenders[name] = Contender(partial(side.evaluation, bench, backbone, 1024), units, 2)
        pairs.append((ours, plain))
    yield from report(take_turns(contenders, 12), pairs)


def scale(bench: Bench) -> Results:
    """One update, by stored samples and classes."""
    contenders, pairs = {}, []
    for method, backbone in (("al-sar", "resnet32"), ("default", "compact:16")):
        sizes = {f"{method}, {s:,} and {c:,}": (s, c) for s, c in ((200_000, 1000), (2000, 10))}
        for name, size in sizes.items():
            start = partial(workloads.at_scale, bench, method, backbone, *size)
            contenders[name] = Contender(start, 10, 50)
        pairs.append(tuple(sizes))
    yield from report(take_turns(contenders, 20), pairs)


def tree(bench: Bench) -> Results:
    """One update of ViT-Tiny's adapters at 112 pixels, batch 16, by stored segments."""
    starts = {"seq-lora": partial(workloads.adapter_updates, bench, "seq-lora", 0)}
    for count in (10, 50):
        start = partial(workloads.adapter_updates, bench, "tree-lora", count)
        starts[f"tree-lora, {count} segments"] = start
    timings = take_turns({name: Contender(start, 3, 3) for name, start in starts.items()}, 20)
    plain, *trees = starts
    yield from report(timings, [(name, plain) for name in trees])


def predict(bench: Bench) -> Results:
    """One 32-pixel image, from the caller's array to a label; and the network's bare pass."""
    contenders, pairs = {}, []
    for own in ("", ", a user's module"):
        pairs.append((f"predict_one{own}", f"Bare forward pass{own}"))
        for name, bare in zip(pairs[-1], (False, True), strict=True):
            start = partial(workloads.single_predictions, bench, bare, bool(own))
            contenders[name] = Contender(start, 100, 50)
    yield from report(take_turns(contenders, 12), pairs)


def adapters(bench: Bench) -> Results:
    """One update of DINOv2-small's adapters at 112 pixels, batch 16."""
    starts = {"tree-sar": workloads.tree_sar_updates, "Plain peft step": rivals.peft_step}
    contenders = {name: Contender(partial(start, bench), 4, 4) for name, start in starts.items()}
    yield from report(take_turns(contenders, 4), [tuple(starts)])


def endurance(bench: Bench) -> Results:
    """default on 500,000 samples, by the 100. A twin replays the second tenth beside the last."""
    start, tenth = partial(workloads.stream, bench, SAMPLES_PER_UNIT), 50_000 // SAMPLES_PER_UNIT
    contenders = {
        "Second tenth": Contender(start, 5, tenth),
        "Last tenth": Contender(start, 5, 9 * tenth),
    }
    timings = take_turns(contenders, tenth // 5)
    yield from report(timings, [("Last tenth", "Second tenth")])


def report(timings: dict[str, Timing], pairs: list[tuple[str, str]]) -> Results:
    for name, timing in timings.items():
        seconds = timing.seconds
        p50, p99 = np.quantile(seconds, [0.5, 0.99])
        figures = {
            "p50": p50,
            "p99": p99,
            "seconds": seconds.sum(),
            "resident": timing.peak_mebibytes,
        }
        rare = {
            "flops_per_second": timing.flops / seconds.sum(),
            "device_mebibytes": timing.peak_device_mebibytes,
        }
        yield Measured(name, figures | {key: value for key, value in rare.items() if value})
    for name, other in pairs:
        low, median, high = np.quantile(timings[name].over(timings[other]), [0.25, 0.5, 0.75])
        yield Measured(f"{name} / {other}", {"ratio": median, "quartiles": [low, high]})


COMPARISONS = {
    run.__name__: run
    for run in (
        *(update, stream, storage, evaluation, predict, adapters),
        *(scale, tree, endurance),
    )
}


def speed(request: Request) -> Results:
    """A case here is one of the comparisons."""
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench.prepare(request.data("cifar10"), Path(folder), request.device)
        for name in filter(request.wants, COMPARISONS):
            for case, figures, _ in COMPARISONS[name](bench):
                yield Measured(f"{name}: {case}", figures)
