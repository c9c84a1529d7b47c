"""Models and modules as other libraries really make them."""

import os
import stat

import numpy as np
import pytest
import timm
import torch
from helpers import engine_of, feed, make, samples, state_of
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from benchmarks.tiny_families import save_family
from streamcl.core.rng import UnfusedDropout
from streamcl.networks.low_rank import matching_layers
from streamcl.networks.operators import OperatorCounter
from streamcl.networks.trace import trace_backbone

pytestmark = pytest.mark.usefixtures("fp32")


@pytest.mark.parametrize(
    ("family", "target", "edit", "cause"),
    [
        ("bert", "class", lambda w: {f"module.{k}": v for k, v in w.items()}, "such as module"),
        ("llama", "text", lambda w: {k: v for k, v in w.items() if "lm_head" not in k}, "lm_head"),
        ("vit", "class", lambda w: w | {"layernorm.bias": torch.zeros(3)}, "layernorm.bias"),
    ],
)
def test_weights_that_the_files_lack_are_never_made_up(family, target, edit, cause, tmp_path):
    save_family(family, tmp_path)
    save_file(edit(load_file(path := tmp_path / "model.safetensors")), path)
    with pytest.raises(ValueError, match=f"its files lack.*{cause}"):
        streamcl.create(target=target, backbone=f"hf:{tmp_path}")


def test_a_pooler_or_a_decoder_that_never_runs_may_be_missing(tmp_path):
    for family, start in (("bert", "pooler."), ("t5", "decoder.")):
        save_family(family, tmp_path / family)
        weights = load_file(path := tmp_path / family / "model.safetensors")
        save_file({k: v for k, v in weights.items() if not k.startswith(start)}, path)
        learner = feed(streamcl.create(backbone=f"hf:{tmp_path / family}"), [("a", 1), ("zz", 2)])
        assert learner.predict_one("zz") == 2


@pytest.mark.parametrize(
    ("family", "kind", "target", "cause"),
    [
        ("fnet", "Text encoder", "class", "fnet model's features change with a text's padding"),
        ("paligemma", "Vision-language, on text alone", "text", "paligemma model reads a prompt"),
    ],
)
def test_a_model_that_would_be_taught_wrongly_is_refused_by_name(
    family, kind, target, cause, tmp_path
):
    save_family(family, tmp_path, kind)
    with pytest.raises(ValueError, match=cause):
        streamcl.create(target=target, backbone=f"hf:{tmp_path}")


@pytest.mark.parametrize("family", ["opt", "bart"])
def test_recomputing_changes_no_gradient(family, tmp_path):
    save_family(family, tmp_path)

    def adapters(recompute):
        settings = {"recompute": recompute, "batch_size": 2, "answer_tokens": 6, "rank": 2}
        options = {"max_tokens": 8, "budget": streamcl.Budget(updates_per_sample=1), "seed": 1}
        learner = streamcl.create(
            "seq-lora", target="text", backbone=f"hf:{tmp_path}", settings=settings, **options
        )
        assert feed(learner, [("abc", "de")] * 4).usage.steps >= 3
        return engine_of(learner).weights.optimizer.means

    torch.testing.assert_close(adapters(True), adapters(False), atol=1e-5, rtol=1e-3)


class Mixer(nn.Module):
    """Attention under names that no list holds."""

    def __init__(self):
        super().__init__()
        self.one, self.two, self.three, self.four = (nn.Linear(4, 4) for _ in range(4))

    def forward(self, images):
        x = nn.functional.adaptive_avg_pool2d(images, 2).flatten(2)
        weights = (self.two(x) @ self.one(x).mT).softmax(-1)
        return self.four(weights @ self.three(x)).mean(1)


def test_attention_is_found_by_what_it_does_and_the_default_says_if_nothing_adapts(caplog):
    assert list(matching_layers(Mixer(), "attention")) == ["two", "three"]
    frozen = nn.Conv2d(3, 4, 3).requires_grad_(False)
    learner = streamcl.create(backbone=frozen, budget=streamcl.Budget("1G"), image_size=8)
    assert learner.plan.startswith("kernel")
    assert ["no linear layer to adapt" in line for line in caplog.messages] == [True]


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_efficientnet", "test_convnext"])
def test_one_backward_pass_prices_every_depth_as_a_pass_to_that_depth_costs(name):
    module = timm.create_model(name, num_classes=0, **{"img_size": 32} if "vit" in name else {})
    trace = trace_backbone(module, (32, 32), 2)
    total = module(torch.rand(2, 3, 32, 32)).sum()
    for depth, price in enumerate(trace.backward_by_depth[:-1]):
        live = [module.get_parameter(n) for b in trace.blocks[depth:] for n in b.parameters]
        with OperatorCounter() as counter:
            torch.autograd.grad(total, live, retain_graph=True)
        assert counter.flops == price


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.layers = nn.ModuleList(
                nn.Sequential(nn.Linear(n, 16), nn.Tanh()) for n in (192, 16)
            )
        self.reentrant = reentrant

    def forward(self, x):
        x = x.flatten(1)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.filterwarnings("ignore:None of the inputs")  # torch says so of any prediction.
@pytest.mark.parametrize("method", ["default", "er", "al-sar", "mir", "seq-lora"])
def test_reentrant_checkpointing_trains_and_is_billed(method):
    module = Checkpointed(True)
    learner = make(
        method, backbone=module, budget=streamcl.Budget(updates_per_sample=1), image_size=8
    )
    before = {k: v.clone() for k, v in engine_of(learner).network.backbone.state_dict().items()}
    with FlopCounterMode(display=False) as counter:
        usage = feed(learner, samples(30)).usage
    trained = engine_of(learner).network.backbone.named_parameters()
    assert {not torch.equal(p, before[k]) for k, p in trained if p.requires_grad} == {True}
    assert 0.6 * usage.flops < counter.get_total_flops() <= usage.flops
    assert learner.predict_one(samples(1)[0][0]) in learner.classes


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpointing_learns_what_the_other_kind_does():
    budget = streamcl.Budget(updates_per_sample=1)
    one, other = (
        feed(make("er", backbone=Checkpointed(r), budget=budget), samples(20))
        for r in (True, False)
    )
    torch.testing.assert_close(*(engine_of(x).network.state_dict() for x in (one, other)))
    assert state_of(one) != state_of(other)  # It costs more.


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("packed", [False, True])
def test_recurrent_layers_run_unfused_alike(kind, packed):
    layer, x = (
        kind(3, 4, 3, dropout=1e-9, bidirectional=True, batch_first=True),
        torch.rand(2, 5, 3),
    )
    x = pack_padded_sequence(x, [5, 2], batch_first=True) if packed else x
    with UnfusedDropout():
        found = layer(x)
    torch.testing.assert_close(found, layer(x))


def test_a_transformer_layer_drops_out_where_a_generator_can_be_given():
    calls = []

    class Noting(OperatorCounter):
        def __torch_dispatch__(self, operator, *rest, **more):
            calls.append(str(operator))
            return super().__torch_dispatch__(operator, *rest, **more)

    layer, x = nn.MultiheadAttention(4, 2, 1e-9), torch.rand(3, 2, 4)
    with UnfusedDropout(), Noting():
        found, weights = layer(x, x, x, need_weights=False)
    assert weights is None
    assert "aten._softmax.default" in calls  # Fused attention has a softmax of its own.
    torch.testing.assert_close(found, layer(x, x, x)[0])


@pytest.mark.parametrize("way", ["here", "link", "new"])
def test_an_export_goes_into_any_empty_folder_and_others_can_read_it(way, tmp_path, monkeypatch):
    (folder := tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(folder)
    out = "." if way == "here" else tmp_path / way
    feed(make("seq-lora"), samples(5)).export(out, format="merged")
    modes = {name: stat.S_IMODE(os.stat(f"{out}/{name}").st_mode) for name in os.listdir(out)}
    assert modes == dict.fromkeys(
        ["head.safetensors", "model.safetensors", "streamcl.json"], modes["streamcl.json"]
    )


@pytest.mark.slow
def test_a_t5_that_was_trained_in_bf16_runs_as_onnx(tmp_path):
    import onnxruntime

    save_family("t5", tmp_path / "t5")
    learner = streamcl.create(
        "seq-lora", backbone=f"hf:{tmp_path / 't5'}", settings={"precision": "bf16"}, max_tokens=8
    )
    feed(learner, [("abc", "x"), ("zzz", "y")] * 20).export(tmp_path / "out", format="onnx")
    ids = np.array([engine_of(learner).inputs.reader.tokenizer.encode("abc").ids])
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    (found,) = session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    assert found[0] == pytest.approx(list(learner.predict_proba_one("abc").values()), abs=0.05)
