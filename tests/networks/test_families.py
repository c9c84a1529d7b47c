"""Every family of models against transformers' own results."""

from pathlib import Path

import pytest
from conformance import conformance

import streamcl
from benchmarks.tiny_families import FAMILIES, KINDS, save_family

QUICK = ("longformer", "gpt2", "mixtral", "bart", "clip")


@pytest.mark.filterwarnings("error:these operators have no price")
@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in KINDS],
)
def test_a_family_conforms(family, tmp_path):
    found = conformance(family, tmp_path)
    assert [name for name, passed in found.items() if not passed] == []
    assert found["ran_over_billed"] == pytest.approx([1, 1], abs=0.01)


def test_the_manual_lists_the_families_that_are_tested():
    page = (Path(__file__).parents[2] / "docs/reference/models.md").read_text("utf-8")
    for kind, families in FAMILIES.items():
        assert f"| {kind} | {', '.join(families)} |" in page


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "t5", "mixtral"])
def test_on_cuda_a_writer_learns_its_answer(family, tmp_path):
    save_family(family, tmp_path)
    options = {"budget": streamcl.Budget(updates_per_sample=1), "max_tokens": 128, "seed": 1}
    settings = {"learning_rate": 0.01, "answer_tokens": 8}
    learner = streamcl.create(
        target="text", backbone=f"hf:{tmp_path}", settings=settings, device="cuda", **options
    )
    learner.learn_many(["a cat"] * 80, ["mice"] * 80)
    assert learner.predict_one("a cat") == "mice"
