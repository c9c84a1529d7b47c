"""What a learner may spend, and the presets that name it."""

import os
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, fields
from fractions import Fraction
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from streamcl.budget.units import format_flops, format_nbytes, parse_flops, parse_nbytes, parse_rate
from streamcl.core.errors import BudgetError, InvalidTypeError, check_choice

EXEMPTIBLE = ("optimizer", "slot_metadata")
DEFAULT_UPDATES_PER_SAMPLE = Fraction(1, 4)
AUTO_SAMPLE_NBYTES = 32 * 2**20
_PRESETS = "streamcl.budget.presets"


@dataclass(frozen=True, init=False)
class Budget:
    """A compute allowance for each sample, and a cap on the bytes held between samples.

    Args:
        flops_per_sample: such as 414e6 or "414M". One multiply-add is 2 FLOPs.
        memory: bytes, such as "16MiB"; None or "unlimited" for no cap; or "auto" for what
            the model needs plus 32 MiB, or 64 MiB where inputs are kept beside their features.
        updates_per_sample: compute as a multiple of one unfrozen update, in place of
            `flops_per_sample`. With neither, it is 1/4.
        exempt: state left out of the cap: "optimizer", "slot_metadata" or both.
    """

    flops_per_sample: int | None
    memory: int | Literal["auto"] | None
    updates_per_sample: Fraction | None
    exempt: tuple[str, ...]

    def __init__(
        self,
        flops_per_sample: float | str | None = None,
        memory: float | str | None = "auto",
        *,
        updates_per_sample: float | Fraction | str | None = None,
        exempt: Iterable[str] = (),
    ) -> None:
        if flops_per_sample is not None and updates_per_sample is not None:
            raise BudgetError("give flops_per_sample or updates_per_sample, not both")
        if flops_per_sample is None and updates_per_sample is None:
            updates_per_sample = DEFAULT_UPDATES_PER_SAMPLE
        # The class is frozen, so plain assignment would raise.
        vars(self).update(
            flops_per_sample=None if flops_per_sample is None else parse_flops(flops_per_sample),
            memory=_parse_memory(memory),
            updates_per_sample=(
                None if updates_per_sample is None else parse_rate(updates_per_sample)
            ),
            exempt=_parse_exempt(exempt),
        )

    def __str__(self) -> str:
        flops = self.flops_per_sample
        compute = format_flops(flops) if flops else f"{self.updates_per_sample} updates"
        if self.memory == "auto":
            cap = "an automatic cap"
        else:
            cap = "unlimited bytes" if self.memory is None else format_nbytes(self.memory)
        exempt = f" (exempt: {', '.join(self.exempt)})" if self.exempt else ""
        return f"{compute} a sample, {cap}{exempt}"


BudgetLike = Budget | str | os.PathLike[str] | None


def as_budget(budget: BudgetLike) -> Budget:
    """Accept a budget, a preset's name, a TOML file's path, or None for the default."""
    if budget is None or isinstance(budget, Budget):
        return budget or Budget()
    if not isinstance(budget, str | os.PathLike):
        raise InvalidTypeError(
            f"budget must be a Budget, a preset's name or a TOML path, not {budget!r}"
        )
    name = os.fspath(budget)
    try:
        if name.lower() in preset_names():
            source = files(_PRESETS) / f"{name.lower()}.toml"
        elif name.lower().endswith(".toml") or Path(name).is_file():
            source = Path(name)
        else:
            check_choice("preset", name, preset_names())
        return _from_table(tomllib.loads(source.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError) as error:
        raise BudgetError(f"cannot load budget {name}: {error}") from error


def preset_names() -> list[str]:
    names = (entry.name for entry in files(_PRESETS).iterdir())
    return sorted(name.removesuffix(".toml") for name in names if name.endswith(".toml"))


def as_arguments(budget: Budget) -> dict[str, Any]:
    """Plain data from which `Budget(**data)` makes an equal budget."""
    rate = budget.updates_per_sample
    return vars(budget) | {"updates_per_sample": rate and str(rate), "exempt": [*budget.exempt]}


def overridden(
    budget: Budget, flops_per_sample: str | None, updates_per_sample: str | None, memory: str | None
) -> Budget:
    """Replace the values that are given. Exemptions stay."""
    arguments = as_arguments(budget)
    if flops_per_sample is not None or updates_per_sample is not None:
        arguments.update(flops_per_sample=flops_per_sample, updates_per_sample=updates_per_sample)
    if memory is not None:
        arguments.update(memory=memory)
    return Budget(**arguments)


def _from_table(table: dict[str, Any]) -> Budget:
    arguments = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(arguments) < len(table):
        raise BudgetError("a key is given twice, in different spellings")
    for key in arguments:
        check_choice("key", key, [field.name for field in fields(Budget)])
    # A file that was cut short must not quietly become the default budget.
    if "memory" not in arguments or not {"flops_per_sample", "updates_per_sample"} & set(arguments):
        raise BudgetError("it must set memory, and flops_per_sample or updates_per_sample")
    return Budget(**arguments)


def _parse_memory(memory: object) -> int | Literal["auto"] | None:
    word = str(memory).strip().lower()
    if memory is None or word == "unlimited":
        return None
    return "auto" if word == "auto" else parse_nbytes(memory)


def _parse_exempt(exempt: Iterable[str]) -> tuple[str, ...]:
    given = exempt if isinstance(exempt, Iterable) and not isinstance(exempt, str) else [exempt]
    items = {str(item).strip().lower() for item in given}
    for item in items:
        check_choice("exemption", item, EXEMPTIBLE)
    return tuple(sorted(items))
