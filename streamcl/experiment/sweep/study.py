"""A study file, and the runs that it asks for. docs/guides/studies.md describes the format."""

import tomllib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from streamcl.budget.spec import as_budget
from streamcl.core.errors import (
    InvalidTypeError,
    InvalidValueError,
    StreamclError,
    check_choice,
    check_integer,
)
from streamcl.core.plugins import load_plugin
from streamcl.experiment.config import OPTIONS, RIVER, RunConfig, checked_options, option_name
from streamcl.recipes.registry import RECIPES, methods

FORMAT_VERSION = 1
MAX_RUNS = 100_000
METRICS = ("a_auc", "a_last")
_AXES = ("methods", "streams", "budgets", "seeds")
_BUDGET_KEYS = ("budget", "flops_per_sample", "updates_per_sample", "memory")
Table = dict[str, Any]


@dataclass(frozen=True)
class Cell:
    """One method on one stream at one budget."""

    config: RunConfig
    #: The changes of settings to choose among; empty where there is no grid.
    candidates: list[Table]

    def with_settings(self, changes: Table) -> RunConfig:
        return replace(self.config, method_settings=self.config.method_settings | changes)


@dataclass(frozen=True)
class Study:
    cells: list[Cell]
    seeds: list[int]
    tuning_seeds: list[int]
    validation: float
    metric: str

    def trials(self, cell: Cell, changes: Table) -> list[RunConfig]:
        config = replace(cell.with_settings(changes), validation=self.validation)
        return [replace(config, seed=seed) for seed in self.tuning_seeds]

    def runs(self, cell: Cell, changes: Table) -> list[RunConfig]:
        return [replace(cell.with_settings(changes), seed=seed) for seed in self.seeds]


def read_study(path: Path, data: str | list[str] | None = None) -> Study:
    try:
        return _study(tomllib.loads(path.read_text(encoding="utf-8-sig")), path.parent, data)
    except (StreamclError, tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InvalidValueError(f"{path}: {error}") from error


def _study(raw: Table, beside: Path, data: str | list[str] | None) -> Study:
    if not raw:
        raise InvalidValueError(
            'it is empty; start with a line such as: methods = ["default", "er"]'
        )
    file = _table("key", raw, (*_AXES, "method", "tuning", "plugins", "format_version", *OPTIONS))
    check_integer("format_version", file.pop("format_version", 1), 1, FORMAT_VERSION)
    for plugin in _listed("plugins", file.pop("plugins", []), may_be_empty=True):
        load_plugin(str(plugin), beside)
    tables = file.pop("method") if isinstance(file.get("method"), dict) else {}
    tuning = _table("tuning key", file.pop("tuning", {}), ("seeds", "validation", "metric"))
    usual = [list(tables) or ["default"], [None], [None], [1, 2, 3]]
    names, streams, budgets, seeds = map(_axis, [file] * 4, _AXES, usual)
    for name in tables:
        check_choice("method table", name, list(map(str, names)))
    # Every seed is then tested on the same held-out samples, and no tuning run sees them.
    shared = {"split_seed": 0} | checked_options(file, beside) | ({"data": data} if data else {})
    if isinstance(given := shared.get("validation"), float):
        raise InvalidValueError(f"put validation = {given} under [tuning]")
    for seed in (*seeds, *(tuning_seeds := _listed("seeds", tuning.get("seeds", [101])))):
        check_integer("a seed", seed, 0)
    _check_size(prod(map(len, (names, streams, budgets, seeds))))
    cells = [
        _cell(shared, name, tables.get(name, {}), [{"stream": stream}, _budget(budget)], beside)
        for stream, budget, name in product(streams, budgets, map(str, names))
    ]
    cells += _controls(cells)
    _check_size(sum(len(seeds) + len(cell.candidates) * len(tuning_seeds) for cell in cells))
    if any(cell.candidates for cell in cells) and set(seeds) & set(tuning_seeds):
        raise InvalidValueError("the seeds under [tuning] must differ from those that are reported")
    check_choice("metric", metric := str(tuning.get("metric", "a_auc")).lower(), METRICS)
    validation = checked_options({"validation": tuning.get("validation", 0.1)})["validation"]
    return Study(cells, seeds, tuning_seeds, validation, metric)


def _cell(shared: Table, name: str, raw: object, axes: list[Table], beside: Path) -> Cell:
    own = _table(f"key under [method.{name}]", raw, (*OPTIONS, "grid"))
    grid = _table("setting", own.pop("grid", {}))
    if axis := next((key for key in ("seed", "validation", "name") if key in own), None):
        raise InvalidValueError(f"{axis} cannot be set under [method.{name}]")
    own = checked_options(own, beside)
    method = own.get("method", name)
    if not method.startswith(RIVER):
        method = method if method in methods() else method.lower()
        check_choice("method", method, methods())
    settings = shared.get("method_settings", {}) | own.get("method_settings", {})
    options = shared | checked_options(axes[0] | axes[1], beside)
    if axes[1].get("flops_per_sample") or axes[1].get("updates_per_sample"):
        options |= {key: None for key in _BUDGET_KEYS[1:3] if key not in axes[1]}
    options |= own | {"method": method, "method_settings": settings}
    config = RunConfig.of(options | ({"name": name} if name.lower() != method.lower() else {}))
    as_budget(config.budget)
    if grid and config.horizon:
        raise InvalidValueError(
            f"{name} has a grid, and a run with a horizon holds nothing out to tune on"
        )
    return Cell(config, list(_combinations(grid)) if grid else [])


def _controls(cells: list[Cell]) -> list[Cell]:
    """A user's method may owe its lead to its base, which thus runs with the same options."""
    known, controls = [replace(cell.config, name=None) for cell in cells], []
    for cell in cells:
        if not (base := cell.config.method in RECIPES and RECIPES[cell.config.method].base):
            continue
        given, usual = cell.config.method_settings, vars(RECIPES[base].settings)
        shared = {name: value for name, value in given.items() if name in usual}
        config = replace(cell.config, method=base, method_settings=shared, name=None)
        if config not in known:
            known.append(config)
            grid = {
                repr(own): own
                for one in cell.candidates
                if (own := {n: one[n] for n in one if n in usual})
            }
            controls.append(Cell(config, list(grid.values())))
    return controls


def _combinations(grid: Table) -> Iterator[Table]:
    values = [_listed(name, choices) for name, choices in grid.items()]
    _check_size(prod(map(len, values)))
    return (dict(zip(grid, chosen, strict=True)) for chosen in product(*values))


def _budget(budget: object) -> Table:
    if isinstance(budget, dict):
        return _table("budget key", budget, _BUDGET_KEYS)
    return {} if budget is None else {"budget": budget}


def _axis(file: Table, plural: str, usual: list[Any]) -> list[Any]:
    given = [key for key in (plural, plural.removesuffix("s")) if key in file]
    if len(given) > 1:
        raise InvalidValueError(f"give {given[0]} or {given[1]}, not both")
    return _listed(given[0], file.pop(given[0])) if given else usual


def _listed(name: str, value: object, may_be_empty: bool = False) -> list[Any]:
    values = value if isinstance(value, list) else [value]
    if not (values or may_be_empty):
        raise InvalidValueError(f"{name} is empty")
    _check_size(len(values))
    if len(set(map(repr, values))) < len(values):
        raise InvalidValueError(f"{name} lists a value twice")
    return values


def _table(kind: str, raw: object, keys: Collection[str] = ()) -> Table:
    if not isinstance(raw, dict):
        raise InvalidTypeError(f"expected a table with each {kind}, not {raw!r:.60}")
    table = {option_name(key): value for key, value in raw.items()}
    if len(table) < len(raw):
        raise InvalidValueError(f"a {kind} is given twice, in different spellings")
    for key in table if keys else ():
        check_choice(kind, key, keys)
    return table


def _check_size(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InvalidValueError(
            f"a study has at most {MAX_RUNS:,} runs, and this one has {runs:,} or more"
        )
