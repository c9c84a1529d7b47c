"""Every benchmark by name. A module is imported only when one of its benchmarks runs."""

from collections.abc import Callable
from functools import partial
from importlib import import_module

from benchmarks.harness import Request, Results
from benchmarks.studies import STUDIES

_BY_MODULE = {
    "adapting": "adapting adapting-budgets adapting-times",
    "adapting_parts": "adapting-parts",
    "addresses": "addresses",
    "awkward_tables": "awkward-tables",
    "calls": "calls",
    "chats": "chats create-time",
    "codec": "codec",
    "compiled": "table-speed table-growth table-scaling first-answer",
    "concepts": "concepts",
    "crashes": "crashes",
    "decisions": "decisions intervals asking",
    "doubts": "doubts",
    "features": "drift-rules drift-numbers calibration label-swap",
    "generation": "gen-default gen-orders",
    "generation_costs": "gen-ledger",
    "gpu": "gpu",
    "growth": "growth growth-paths",
    "int8": "int8",
    "interfaces": "interfaces",
    "kills": "kills",
    "ledger": "ledger",
    "live": "live-rate live-latency live-overload",
    "long_texts": "long-texts",
    "many": "many-bytes many-served equal-candidates",
    "many_kills": "many-kills",
    "no_options": "no-options text-speed",
    "offline_lora": "offline-lora",
    "on_call": "durable-rate busy-latency bad-hour long-run",
    "real": "real-streams rates held-out",
    "release": "over-release",
    "shuffled_tables": "shuffled-tables embeddings",
    "speed": "speed",
}
_MODULES = {name: module for module, names in _BY_MODULE.items() for name in names.split()}
NAMES = [*STUDIES, *_MODULES]


def benchmark(name: str) -> Callable[[Request], Results]:
    if name in STUDIES:
        return partial(import_module("benchmarks.accuracy").study, STUDIES[name]())
    return getattr(import_module(f"benchmarks.{_MODULES[name]}"), name.replace("-", "_"))
