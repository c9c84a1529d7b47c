"""Importing what only an extra installs."""

from importlib import import_module
from typing import Any

from streamcl.core.errors import InvalidValueError


class MissingExtraError(ImportError, InvalidValueError):
    """A ValueError too, since it is an option's value that asks for the extra."""


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs {module}. In streamcl's folder, run: pip install '.[{extra}]'"
        ) from error
