"""The manual's Python runs, its commands and study files parse, and its links lead somewhere."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import click
import peft
import pytest
import safetensors.torch
import torch
import transformers
from helpers import feed, from_hub, samples, unread_settings

import streamcl
from streamcl.command.cli import main
from streamcl.command.options import typed
from streamcl.experiment.config import RunConfig
from streamcl.experiment.sweep.study import read_study

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md")))}
DINOV2 = "facebook/dinov2-small"
DOWNLOADS = {
    "adapters": DINOV2,
    "artihippo": DINOV2,
    **dict.fromkeys(("README", "text"), "sentence-transformers/all-MiniLM-L6-v2"),
    "writing": "google/flan-t5-small",
}


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", PAGES[page].read_text("utf-8"), re.M | re.S)
    return [code for kind, code in found if kind == language]


def taken_for_granted(page):
    """The names that a page uses without making them."""
    stream = samples(40, side=28)
    names = {"streamcl": streamcl, "stream": stream, "dataset": stream}
    names["image"], names["label"] = stream[0]
    if page == "checkpoints":
        names["learner"] = feed(streamcl.create(backbone="auto"), stream[:2])
    if page == "adapters":
        names["learner"] = feed(streamcl.create("seq-lora", image_size=28), stream[:16])
        names |= {"peft": peft, "transformers": transformers, "safetensors": safetensors}
        names |= {"F": torch.nn.functional, "normalised_images": torch.zeros(1, 3, 28, 28)}
    return names


@pytest.mark.usefixtures("own_methods")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page in DOWNLOADS))
        for page in PAGES
        if blocks(page, "python")
    ],
)
def test_a_pages_python_gives_what_it_says(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page in DOWNLOADS:
        from_hub(DOWNLOADS[page])
    names = taken_for_granted(page)
    code = "".join(blocks(page, "python"))
    checked, claims = re.subn(r"^(\S.*)  # gives (.*)", r"assert (\1) == \2", code, flags=re.M)
    assert claims, "a page's code must state a result, as in `1 + 1  # gives 2`"
    exec(checked, names)


def test_the_api_reference_is_what_the_docstrings_give():
    generated = runpy.run_path(str(ROOT / "docs/reference/generate.py"))["page"]()
    assert PAGES["api"].read_text("utf-8") == generated, "run make docs"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/[\w-]+/([\w-]+)\.md\)", PAGES["README"].read_text("utf-8")))
    assert listed == PAGES.keys() - {"README"}


def test_the_river_classifier_takes_the_arguments_of_create():
    river, plain = map(inspect.signature, (streamcl.RiverClassifier, streamcl.create))
    assert river.parameters.keys() == plain.parameters.keys() - {"target"}


@pytest.mark.usefixtures("own_methods")
def test_the_commands_have_only_real_options_methods_presets_and_settings(monkeypatch):
    monkeypatch.chdir(ROOT)
    text = "".join(code for page in PAGES for code in blocks(page, "")).replace("\\\n", "")
    lines = re.findall("^streamcl (.*)", text, re.M)
    assert len(lines) > 10
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        command = main.commands[name]
        _, left_over, _ = command.make_parser(click.Context(command)).parse_args(arguments[:])
        assert not left_over
        if name in ("run", "serve"):
            with command.make_context(name, arguments) as context:
                given = typed(context.params).items()
            config = RunConfig.of({key: value for key, value in given if key in vars(RunConfig())})
            assert unread_settings(config) == set()


def test_the_study_file_reads(tmp_path):
    (tmp_path / "study.toml").write_text(*blocks("studies", "toml"))
    assert len(read_study(tmp_path / "study.toml").cells) == 12


def test_the_method_shown_is_the_example():
    assert blocks("extending", "python")[0] == (ROOT / "examples/my_method.py").read_text()


def test_every_link_leads_somewhere():
    for page in (*PAGES.values(), ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall("^#+ (.*)", target.read_text("utf-8").lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, file, anchor)
