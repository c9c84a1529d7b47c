"""Bringing what earlier releases stored up to date: one function for each version.

No other module knows of an earlier format. docs/reference/formats.md lists the versions.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from streamcl.budget.spec import AUTO_SAMPLE_NBYTES, Budget
from streamcl.core.state import State
from streamcl.engine.active import KEPT_DOUBTS, Wanted
from streamcl.engine.evidence import Chances, Errors
from streamcl.recipes.catalog import ADAPTIVE
from streamcl.recipes.planning import BIN_NBYTES, choose_bins, mlp_width
from streamcl.recipes.recipe import updates
from streamcl.recipes.registry import RECIPES, methods
from streamcl.rules.columns import FIRST_VALUES, MAX_SPREADS, OUTLIER_SPREADS
from streamcl.samples.bins import pool_for
from streamcl.samples.key_names import KeyNames
from streamcl.samples.ranges import Ranges

#: By the journal's version, the SQL that brings it to the next. Version 1 had no checksums, and
#: left deleted records in its free pages. Version 2 held the ids, and not their digests. Version 3
#: had no times or lists among a dict's values, and version 4 no weights or default labels.
JOURNAL_MIGRATIONS = {
    1: "VACUUM; BEGIN; ALTER TABLE records ADD crc INTEGER; PRAGMA user_version = 2; COMMIT;",
    2: "BEGIN; UPDATE ids SET half = digest(half); PRAGMA user_version = 3; COMMIT; VACUUM;",
    3: "PRAGMA user_version = 4;",
    4: "PRAGMA user_version = 5;",
}
_REMOVED_SETTINGS = ("resting", "fix_after", "cache_bytes", "recall")
_NEW_SCALE = {"floor": -torch.inf, "farthest": 0.0, "tilt": 0.0}
_REPLACED_VALUES = {
    "segments": ("drift", "length"),
    "admission": ("balanced-reservoir", "balanced"),
}


def migrate_checkpoint(saved: State, version: int) -> None:
    """In place, on all that a checkpoint file holds."""
    for step in _STEPS[version - 1 :]:
        step(saved)
    if "candidate" in saved:
        migrate_checkpoint(saved["candidate"], version)


def migrate_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """A run's or a server's options, of any version."""
    method, settings = options.get("method", "default"), options.get("method_settings", {})
    return {**options, "method_settings": _without_removed(method, settings)}


def migrate_river_model(state: Mapping[str, Any]) -> dict[str, Any]:
    """A pickled River model's arguments, of any version. Its learner is a checkpoint."""
    settings = state["settings"] and _without_removed(state["method"], state["settings"])
    return {
        **dict.fromkeys(("freeze_depth", "horizon", "text_fields")),
        **state,
        "settings": settings,
    }


def _from_version_1(saved: State) -> None:
    """Every class had its own mean gradient, however many there were."""
    learner = saved["learner"]
    if learner["blueprint"]["recipe"] in ("sar", "al-sar"):
        learner["blueprint"]["settings"]["similarity_groups"] = 0
        if "state" in learner:
            learner["state"]["tables"]["retriever"]["joined"] = torch.zeros(0, dtype=torch.int32)


def _from_version_2(saved: State) -> None:
    """The ledger had fewer items."""
    if state := saved["learner"].get("state"):
        state["ledger"].setdefault("cut_texts", 0)
        for item in ("trials", "teacher", "herding", "statistics", "solves", "adapters", "search"):
            state["ledger"]["flops_by_item"].setdefault(item, 0)


def _from_version_3(saved: State) -> None:
    """Every learner was a classifier."""
    saved["learner"]["blueprint"].setdefault("target", "class")


def _from_version_4(saved: State) -> None:
    """Nothing was compressed or watched, and what are now settings were fixed."""
    config, state = saved["learner"]["blueprint"], saved["learner"].get("state")
    fixed = {"storage": "raw", "readout": "head", "router": "centroids", "base_precision": "fp32"}
    fixed_off = dict.fromkeys(("drift", "keeps_features"), False)
    usual = _usual_settings(config["recipe"])
    watching = {"watching": False if "keeps_features" in usual else 0.0}
    known = {name: value for name, value in (fixed | fixed_off | watching).items() if name in usual}
    config |= {"settings": known | config["settings"], "layout": 1}
    if not state:
        return
    state |= {"skipped": 0, "packing": {}} | state
    for count in ("skipped_steps", "rule_changes", "correction_flops"):
        state["ledger"].setdefault(count, 0)
    for item in ("encoding", "watching"):
        state["ledger"]["flops_by_item"].setdefault(item, 0)
    for store in _stores(state):
        store.setdefault("shape", list(store["images"].shape[1:]))


def _from_version_5(saved: State) -> None:
    """It could have the removed settings' parts, and a learner of version 4 kept its layout.

    It had no prior, quick readers or vocabulary, and read a text in a dict as one category.
    """
    learner = saved["learner"]
    config = learner["config"] = learner.pop("blueprint")
    had_layout_1 = config.pop("layout", 1) == 1
    config["settings"] = _without_removed(config["recipe"], config["settings"])
    config["settings"] |= dict.fromkeys(config.pop("free", ()), "auto")
    if "run" in saved:
        saved["run"]["config"] = migrate_options(saved["run"]["config"])
        scored, skipped = saved["run"]["prequential"], saved["run"].get("unreadable", {"train": 0})
        had_a_label = scored.pop("last_label") is not None
        scored["revealed"] = [scored["samples"] + skipped["train"] - 1] * had_a_label
    if not (state := learner.get("state")):
        return
    # Loading passes over the removed parts' tables and columns.
    state["folded"] = not had_layout_1
    for store in _stores(state):
        store["inputs"] = store.pop("images")
    if had_layout_1 and config.get("features"):
        _widen_features(config, state)
    if "prior" in _usual_settings(config["recipe"]):
        config["settings"].setdefault("prior", "even")
    state["ledger"]["flops_by_item"] |= {"quick_readers": 0, "vocabulary": 0}
    _extend_tables(state["tables"])


def _from_version_6(saved: State) -> None:
    """It had no head for augmentation, no recent doubts and no table of long keys."""
    if live := saved.get("live"):  # Its runner had no snapshots, and counted no classes.
        live |= {"classes": None, "undone": []}
        live["pending"] |= {"gone": torch.zeros(0, dtype=torch.int64), "patience": 0.0}
    config = saved.get("learner", {}).get("config")  # A rival's run has none.
    if config and "augment_head" in _usual_settings(config["recipe"]):
        config["settings"].setdefault("augment_head", False)
    if config and (state := saved["learner"].get("state")):
        state["tables"]["doubts_asked"] = {
            "doubts": torch.zeros(KEPT_DOUBTS, dtype=torch.float16),
            "asked": torch.tensor(0),
        }
        state["tables"]["long_keys"] = {"rows": 0, "entries": torch.zeros(0, dtype=torch.uint8)}


def _from_version_7(saved: State) -> None:
    """A class was known by its name alone, and a merge kept no account of its samples.

    A run read a table's names and categories in lower case.
    """
    if state := saved.get("learner", {}).get("state"):
        state["emptied"] = []
    if "run" in saved:
        saved["run"]["folds"] = True
    for part in ("live", "snapshot"):
        if classes := saved.get(part, {}).get("classes"):
            classes |= {"given_up": [], "branches": {}}


def _from_version_8(saved: State) -> None:
    """Small images were learned from scratch, and a large budget could exchange the recipe."""
    if config := saved.get("learner", {}).get("config"):
        config["small_from_scratch"] = True
        if config.pop("may_adapt", False) and "state" not in saved["learner"]:
            config["recipe"] = ADAPTIVE


def _from_version_9(saved: State) -> None:
    """A table's columns had a mean and a spread alone: no range, bins, linear path or names."""
    if not (state := saved.get("learner", {}).get("state")):
        return
    config, tables = saved["learner"]["config"], state["tables"]
    store, scale = tables.get("store", {}), tables.get("target_scale")
    if scale:
        values = store.get("value", torch.zeros(0, 1, 1, 1))
        scale["negatives"] = torch.tensor(
            not len(values) or bool(values.min().minimum(scale["mean"]) < 0)
        )
        scale |= {name: torch.tensor(value) for name, value in _NEW_SCALE.items()}
    if not (columns := tables.get("columns")):
        return
    width, method = len(columns["means"]), config["recipe"]
    is_surveyed = "admission" in _usual_settings(method) and RECIPES[method].schedule is updates
    # The first values' bytes pay for all that is new, so no slot is given up.
    names = KeyNames(width).max_nbytes if is_surveyed else 0
    tables["key_names"] = {"samples": 0, "counts": [], "max_nbytes": names}
    if lengths := tables.get("token_counts"):
        lengths |= dict.fromkeys(("strain", "strained_at"), torch.tensor(0))
    if not is_surveyed:
        return
    tables["ranges"], tables["survey"] = (
        _ranges(columns, store["inputs"]),
        {"due_at": torch.tensor(0)},
    )
    tables["limits"] = {"table": torch.tensor([[-MAX_SPREADS], [MAX_SPREADS]]).repeat(2, width)}
    if scale:
        tables["target_ranges"] = _ranges(tables["targets"], store["value"])
        tables["line"] = {"table": torch.zeros(4, width)}
    if RECIPES[method].sparse and config.get("features") != "words":
        _add_bins(config, state)


def _from_version_10(saved: State) -> None:
    """It had no weights and no evidence, which under a cap that the user has set would cost slots.

    The kernel head saved both halves of its symmetric sums, and its encoder ran in floats.
    """
    if "run" in saved:
        saved["run"]["prequential"]["ranked"] = None
    if not (state := saved.get("learner", {}).get("state")):
        return
    saved["learner"]["config"]["may_quantise"] = False
    memory, tables = saved["learner"]["config"]["budget"]["memory"], state["tables"]
    tables["weighing"] = dict.fromkeys(("counts", "masses"), torch.zeros(0, dtype=torch.float64))
    parts: dict[str, Wanted | Errors | Chances] = {"wanted": Wanted()}
    if "watched" in tables:
        parts["evidence"] = Errors() if "target_scale" in tables else Chances()
    for table, part in parts.items():
        if not isinstance(memory, int) and (table != "wanted" or "survey" in tables):
            part.allow(AUTO_SAMPLE_NBYTES)
        empty = part.state_dict().items()
        tables[table] = {k: own if isinstance(own, int) else torch.zeros(0) for k, own in empty}
        if memory == "auto":
            state["ledger"]["byte_cap"] += part.nbytes(len(state["network"]["head.weight"]))
    if "total" in (trend := tables.get("trend", {})):
        trend["products"] = trend["products"][*torch.tril_indices(*trend["products"].shape)]


def _ranges(columns: State, stored: torch.Tensor) -> State:
    """In place of the first values. They are those of the stored samples."""
    columns["first"], ranges = columns["first"][:0], Ranges(width := len(columns["means"]))
    ranges.narrow_to(stored[:, :width].flatten(1).double().numpy())
    return {name: torch.from_numpy(table) for name, table in ranges.state_dict().items()}


def _add_bins(config: State, state: State) -> None:
    """With weights of 0. Under a cap that the user has set, they take only a few empty slots."""
    columns, store = state["tables"]["columns"], state["tables"]["store"]
    hidden, width = mlp_width(config["backbone"]), len(columns["means"])
    budget, wanted = Budget(**config["budget"]), pool_for(int((columns["squares"] > 0).sum()))
    bins = hidden and choose_bins(budget, hidden, width, wanted)
    nbytes = 16 * (bins * hidden + width) + BIN_NBYTES * bins + 8
    free = (store["capacity"] - len(store["inputs"])) * store["shape"][0] * 8
    if not bins or (isinstance(budget.memory, int) and nbytes > free / 16):
        return
    if budget.memory == "auto":
        state["ledger"]["byte_cap"] += nbytes
    config["bins"], optimizer, layer = bins, state["optimizer"], "backbone.input.0"
    state["network"][f"{layer}.owners"] = torch.zeros(bins, dtype=torch.int64)
    state["network"]["bins"] = torch.zeros(3, bins)
    for name, shape in ((f"{layer}.bin_weight", (bins, hidden)), (f"{layer}.gain", (width,))):
        copies = [state["average"]["tensors"]] if "average" in state else []
        for table in (state["network"], optimizer["means"], optimizer["squares"], *copies):
            table[name] = torch.zeros(shape)
        optimizer["steps"][name] = torch.zeros(())


def _extend_tables(tables: State) -> None:
    for columns in filter(None, map(tables.get, ("columns", "targets"))):
        # A value that is no longer kept is now infinite.
        had = torch.arange(FIRST_VALUES)[:, None] < columns["counts"]
        columns["first"] = columns["first"].masked_fill(had & columns["first"].isnan(), torch.inf)
        columns |= dict.fromkeys(("healed", "reads_words"), torch.tensor(False))
    if scale := tables.get("target_scale"):
        scale |= {"reach": torch.tensor(OUTLIER_SPREADS), "zeros": torch.tensor(0)}
    if doubts := tables.get("doubts"):  # A change that it had found counts as proven.
        doubts |= dict.fromkeys(
            ("tried_label", "tried_guess", "alarm_at", "hearings"), torch.tensor(0)
        )


def _widen_features(config: State, state: State) -> None:
    """Loading turns float32 into float64, and gives up slots if the cap then requires it."""
    columns = state["tables"]["columns"]
    width = len(columns["means"])
    columns |= {
        "first": torch.full((FIRST_VALUES, width), torch.nan),
        "origins": torch.zeros(width),
    }
    if "standardise" in _usual_settings(config["recipe"]):  # Its sums are of raw values.
        config["settings"]["standardise"] = False
        state["network"]["standardisation"] = torch.tensor([[0.0], [1.0], [0.0]]).repeat(1, width)


def _stores(state: State) -> list[State]:
    return [
        table for table in state["tables"].values() if "images" in table and "capacity" in table
    ]


def _usual_settings(method: str) -> dict[str, Any]:
    """Empty for a plugin that is not loaded, whose learner cannot be opened anyway."""
    return vars(RECIPES[method].settings) if method in methods() else {}


def _without_removed(method: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A plugin may have a setting of its own by one of these names."""
    removed = set(_REMOVED_SETTINGS) - _usual_settings(method).keys()
    kept = {name: value for name, value in settings.items() if name not in removed}
    for name, (old, new) in _REPLACED_VALUES.items():
        if kept.get(name) == old and not _accepts(method, {name: old}):
            kept[name] = new
    return kept


def _accepts(method: str, settings: Mapping[str, Any]) -> bool:
    with suppress(ValueError):
        return method in methods() and bool(RECIPES[method].settings.updated(settings))
    return False


_STEPS: list[Callable[[State], None]] = [
    _from_version_1,
    _from_version_2,
    _from_version_3,
    _from_version_4,
    _from_version_5,
    _from_version_6,
    _from_version_7,
    _from_version_8,
    _from_version_9,
    _from_version_10,
]
CHECKPOINT_VERSION = len(_STEPS) + 1
