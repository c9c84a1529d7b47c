"""Writes api.md from the docstrings of the public names. `make docs` runs it."""

import inspect
import re
from dataclasses import is_dataclass
from pathlib import Path

import streamcl
from streamcl import parts
from streamcl.live.source import Source

HEADER = """# API reference

These names are the public interface, and every other module is internal. `make docs` writes this
page from their docstrings. [Your own method](../guides/extending.md#parts) lists the members of
each part.
"""
#: The library makes these, so their constructors are not public.
MADE_FOR_YOU = ("Learner", "Usage", "Setup")
#: Their docstrings name the class whose arguments they take.
LIKE_ANOTHER = ("RiverRegressor", "SklearnRegressor")


def call(name, function):
    found = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in found if one.name != "self"]
    return re.sub("<function (\\w+) at \\w+>", r"\1", f"`{name}{inspect.Signature(bare)}`")


def prose(name, thing):
    """Its docstring, with any `Args:` as a list."""
    assert thing.__doc__, f"{name} has no docstring"
    text, _, arguments = inspect.cleandoc(thing.__doc__).partition("\n\nArgs:\n")
    listed = re.findall(r"^    (\w[\w, ]*): (.*(?:\n     .*)*)", arguments, re.M)
    lines = [f"- `{names}`: {' '.join(words.split())}" for names, words in listed]
    return "\n\n".join(filter(None, [text, "\n".join(lines)]))


def attributes(kind):
    """A dataclass's fields, each with its `#:` comment."""
    found = re.findall(r"^((?:    #: .*\n)*)    (\w+): ", inspect.getsource(kind), re.M)
    notes = ((name, " ".join(comment.replace("#:", "").split())) for comment, name in found)
    return "\n".join(f"- `{name}`" + (f": {note}" if note else "") for name, note in notes)


def members(kind):
    """Its own, and those that it takes from a private base."""
    bases = [base for base in kind.__mro__[:0:-1] if base.__name__.startswith("_")]
    return {key: member for base in (*bases, kind) for key, member in vars(base).items()}


def entry(name, thing, whole):
    yield f"## {name}"
    is_class = isinstance(thing, type)
    if (
        whole
        and name not in (*MADE_FOR_YOU, *LIKE_ANOTHER)
        and not (is_class and issubclass(thing, Exception))
    ):
        yield call(name, thing)
    yield prose(name, thing)
    if is_dataclass(thing) and name.rpartition(".")[2] in MADE_FOR_YOU:
        yield attributes(thing)
    by_words = {}
    for key, member in members(thing).items() if is_class and whole else ():
        for_the_runner = hasattr(Source, key) and issubclass(thing, Source)
        is_own = getattr(member, "__module__", "").startswith("streamcl") and callable(member)
        if not (key.startswith("_") or for_the_runner) and (is_own or isinstance(member, property)):
            words = " ".join(prose(f"{name}.{key}", member).split())
            is_whole = callable(member) and not words.startswith("As the learner's")
            by_words.setdefault(words, []).append(call(key, member) if is_whole else f"`{key}`")
    yield from (f"- {', '.join(keys)}: {words}" for words, keys in by_words.items())


def page():
    named = [(name, getattr(streamcl, name), True) for name in streamcl.__all__]
    named.sort(key=lambda item: (item[0] not in ("create", "load"), item[0] != "Learner"))
    named += [(f"parts.{name}", getattr(parts, name), False) for name in parts.__all__]
    return "\n".join([HEADER, *(f"{text}\n" for item in named for text in entry(*item))])


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), "utf-8")
