"""Every family of models against transformers' own results."""

import pytest

from benchmarks.families import conformance
from benchmarks.tiny_families import KINDS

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
