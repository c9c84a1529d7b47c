"""BERT's quick pass, against the model's own."""

import copy
import gc

import pytest
import torch
from helpers import engine_of, feed, state_of
from tiny_models import hard_texts

import streamcl
from benchmarks.tiny_families import save_family
from streamcl.networks import packed
from streamcl.networks.low_rank import Form, LowRank, adapted

TEXTS = hard_texts(40, 0)
ASKED = ["red", "a longer text than that", "one " * 60]
pytestmark = pytest.mark.skipif(not packed.can_pack(False), reason="needs oneDNN on x86")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    save_family("bert", folder := tmp_path_factory.mktemp("bert"), "Text encoder")
    return f"hf:{folder}"


@pytest.mark.parametrize("has_adapters", [False, True])
@pytest.mark.parametrize("bf16", [False, True])
def test_it_gives_the_models_own_features(bert, bf16, has_adapters):
    if not packed.can_pack(bf16):
        pytest.skip("oneDNN has no bf16 here")
    learner = feed(streamcl.create("ncm", backbone=bert, device="cpu"), TEXTS[:1])
    module, rng = copy.deepcopy(engine_of(learner).network.backbone), torch.Generator()
    module = adapted(module, Form("all", 2, 1)) if has_adapters else module.eval()
    for name, weight in module.named_parameters():  # Biases, norms and adapters start as if absent.
        weight.detach().normal_("LayerNorm.weight" in name, 0.2, generator=rng)
    assert any(isinstance(layer, LowRank) for layer in module.modules()) == has_adapters
    ids = torch.tensor([[5, 9, 7, 8, 6], [6, 7, -1, -1, -1]])
    with torch.no_grad(), torch.autocast("cpu", enabled=bf16):
        wanted = module(ids)
        with packed.packing():
            found, alone = module(ids), module(ids[1:, :2])
    assert module.model.encoder.layer[0].output.dense.weight.untyped_storage() in packed._by_storage
    torch.testing.assert_close(found, wanted, rtol=0, atol=0.02 if bf16 else 1e-5)
    torch.testing.assert_close(alone, wanted[1:], rtol=0, atol=0.02 if bf16 else 1e-5)


def test_learners_share_one_copy_and_a_set_cap_has_none(bert, fp32):
    gc.collect()
    before, options = len(packed._by_storage), {"backbone": bert, "device": "cpu"}
    capped = feed(
        streamcl.create("kernel", budget=streamcl.Budget(memory="64MiB"), **options), TEXTS
    )
    assert len(packed._by_storage) == before
    first = feed(streamcl.create("kernel", **options), TEXTS)
    held = len(packed._by_storage)
    second = feed(streamcl.create("kernel", **options), TEXTS)
    assert len(packed._by_storage) == held > before
    for text in ASKED:
        assert first.predict_proba_one(text) == pytest.approx(
            capped.predict_proba_one(text), abs=1e-3
        )
    del capped, first, second
    gc.collect()
    assert len(packed._by_storage) == before


def test_it_resumes_exactly(bert, precision, tmp_path):
    learner = feed(streamcl.create(backbone=bert, device="cpu"), TEXTS[:20])
    learner.save(tmp_path / "saved")
    again = streamcl.load(tmp_path / "saved", device="cpu")
    assert engine_of(again).network.packs == packed.can_pack(precision == "bf16")
    assert state_of(feed(again, TEXTS[20:])) == state_of(feed(learner, TEXTS[20:]))
