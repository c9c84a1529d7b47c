"""Importing the user's modules that register methods."""

import importlib
import importlib.util
import sys
import warnings
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from streamcl.core.errors import InvalidValueError

ENTRY_POINT_GROUP = "streamcl.methods"
#: What a sweep's workers must load too.
loaded: list[str] = []


def load_plugin(name: str, beside: Path = Path()) -> None:
    """`name` is a Python file or an importable module."""
    path = (beside / name).resolve() if name.lower().endswith(".py") else None
    if (source := str(path or name)) in loaded:
        return
    try:
        if not path:
            importlib.import_module(name)
        elif spec := importlib.util.spec_from_file_location(f"streamcl_plugin_{len(loaded)}", path):
            assert spec.loader
            sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
    except (ImportError, FileNotFoundError) as error:
        raise InvalidValueError(f"cannot load the plugin {source}: {error}") from error
    loaded.append(source)


@cache
def _entry_points() -> list:
    return list(entry_points(group=ENTRY_POINT_GROUP))


def load_entry_points() -> None:
    """Each is taken off the list first, since loading it may come back here."""
    waiting = _entry_points()
    while waiting:
        entry = waiting.pop(0)
        try:
            entry.load()
        except Exception as error:  # One broken package must not take every method with it.
            warnings.warn(f"cannot load the plugin {entry.name}: {error!r}", stacklevel=2)
