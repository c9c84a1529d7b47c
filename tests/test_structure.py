"""Rules of the source that the import linter cannot state."""

import re
from pathlib import Path

import streamcl

ROOT = Path(__file__).parents[1]
SOURCES = {
    path.relative_to(ROOT / "streamcl").as_posix(): path.read_text("utf-8")
    for path in (ROOT / "streamcl").rglob("*.py")
}


def files_with(pattern):
    return {name for name, text in SOURCES.items() if re.search(pattern, text)}


def test_torchs_private_interfaces_stand_in_one_module():
    private = r"\b(torch|aten)(\.\w+)*\._[a-zA-Z]|\._(schema|forward_hooks|conv_forward)\b"
    assert files_with(private) == {"core/torch_private.py"}


def test_numbas_private_interfaces_stand_in_one_module_and_numpys_in_none():
    assert files_with(r"numba\.(core|np|cpython)|llvmlite") == {"compiled/native.py"}
    assert not files_with(r"\bnp(\.\w+)*\._[a-z]")


def test_few_files_outside_the_kinds_ask_which_kind_they_have():
    kinds = "Images|Texts|Vectors|Dicts|Prompts|Classes|Numbers|Answers|Records|Words|LabelLists"
    flags = r"\.(classifies|generative|reader|has_amounts|index_field)\b(?!\()"
    asks = rf"""{flags}|target [=!]= ["']|is( not|\w+\(.*,)? ({kinds})\b"""
    asking = {name for name in files_with(asks) if not name.startswith("samples/")}
    assert len(asking) <= 12, asking


def test_the_server_reads_no_private_field_of_another_object():
    assert not [name for name in files_with(r"(?<!self)\._[a-z]") if name.startswith("server/")]


def test_the_changelog_and_the_citation_are_of_this_version():
    assert (
        re.search("^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)[1]
        == streamcl.__version__
    )
    assert f"\nversion: {streamcl.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
