import copy
import json

import numpy as np
import pytest
import torch
import transformers
from helpers import engine_of, feed, from_hub, samples, state_of, vectors
from safetensors.torch import save_file
from tiny_models import save_text_model, texts

import streamcl
from streamcl.learner import choice
from streamcl.networks.catalog import make_backbone

PHOTO, TEXTS = np.zeros((90, 1300, 3), np.uint8), texts(150, np.random.default_rng(0))


def plan(x, **options):
    learner = streamcl.create(device="cpu", **options)
    assert learner.predict_one(x) is None
    learner.learn_one(x, "a")
    return learner.plan.partition(",")[0], engine_of(learner).inputs.shape[0]


def test_the_first_sample_picks_the_backbone_and_one_line_says_so(tiny_defaults, caplog):
    text, image = (f"kernel on {name}" for name in tiny_defaults)
    assert plan("red") == (text, 2048)
    assert [tiny_defaults[0] in line for line in caplog.messages] == [True]
    assert plan("red", budget=streamcl.Budget("300M"))[0] == text
    assert plan("red", max_tokens=16) == (text, 16)
    assert plan("red", settings={"label_names": False}) == (text, 2048)
    assert plan(PHOTO) == (image, 224)
    assert plan(PHOTO, image_size=112) == plan(PHOTO, budget=streamcl.Budget("4G")) == (image, 112)
    assert plan(PHOTO[:8, :8], method="kernel") == (image, 224)


def test_a_small_first_image_sets_no_size_and_a_run_on_small_ones_downloads_nothing(tiny_defaults):
    image = f"kernel on {tiny_defaults[1]}"
    assert plan(PHOTO[:64, :64]) == plan(PHOTO[:1, :1], backbone=tiny_defaults[1]) == (image, 224)
    assert streamcl.evaluate(samples(30), device="cpu")["learner"]["recipe"] == "default"


def test_short_budgets_and_its_own_settings_train_from_scratch(tiny_defaults, caplog):
    own_rate = streamcl.Budget(updates_per_sample=0.3)
    assert plan(PHOTO[:64, :64], budget=own_rate) == ("default on compact:16", 64)
    assert plan(PHOTO, image_size=32) == ("default on compact:16", 32)
    assert plan(PHOTO[:, :70], backbone="auto")[0] == "default on compact:16"
    assert plan(PHOTO[:, :70], settings={"learning_rate": 0.01})[0] == "default on compact:16"
    assert not caplog.messages
    for budget in (streamcl.Budget("40M"), streamcl.Budget(memory="16MiB")):
        assert plan(PHOTO[:, :70], budget=budget)[0] == "default on compact:16"
        assert plan("red", budget=budget)[0] == "default on mlp:64"
    assert ["from scratch" in line for line in caplog.messages] == [True] * 4


@pytest.mark.parametrize("backbone", [None, "auto"])
def test_texts_are_learned_and_resumed_exactly(backbone, tiny_defaults, precision):
    first = streamcl.create(backbone=backbone, device="cpu")
    second = copy.deepcopy(feed(copy.deepcopy(first), TEXTS[:40]))
    assert state_of(feed(first, TEXTS[:100])) == state_of(feed(second, TEXTS[40:100]))
    xs, ys = zip(*TEXTS[100:], strict=True)
    assert np.mean(np.array(first.predict_many(xs)) == ys) > 0.9
    with pytest.raises(TypeError, match="takes strings"):
        first.learn_one({"text": "red"}, "colour")


def test_a_model_out_of_reach_is_an_error_that_changes_nothing(monkeypatch, tmp_path):
    def unreachable(*_, **__):
        raise OSError("We couldn't connect.")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", unreachable)
    before = state_of(learner := streamcl.create())
    with pytest.raises(streamcl.DownloadError, match=r'couldn\'t connect.*backbone="auto"'):
        learner.learn_one("red", "colour")
    assert state_of(learner) == before
    assert feed(learner, vectors(2)).usage.samples == 2


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True}, lambda h: h[0]),
        ({"pooling_mode": "lasttoken"}, lambda h: h[-1]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda h: h.sum(0) / 3**0.5),
        ({"pooling_mode": ["weightedmean"]}, lambda h: (h[0] + 2 * h[1] + 3 * h[2]) / 6),
        ({"pooling_mode_max_tokens": True}, lambda h: h.amax(0)),
    ],
)
def test_a_sentence_encoder_is_pooled_as_its_files_say(config, pool, tmp_path):
    name, dense = save_text_model("distilbert", tmp_path), torch.nn.Linear(16, 5)
    kinds = {"": "Transformer", "1": "Pooling", "2": "Dense", "3": "Normalize"}
    layer = {"in_features": 16, "out_features": 5, "bias": True, "activation_function": "nn.Tanh"}
    modules = [{"path": path, "type": f"models.{kind}"} for path, kind in kinds.items()]
    for path, data in (
        ("modules.json", modules),
        ("1/config.json", config),
        ("2/config.json", layer),
    ):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(json.dumps(data))
    save_file(dense.state_dict(prefix="linear."), tmp_path / "2/model.safetensors")

    hidden = transformers.AutoModel.from_pretrained(tmp_path)(torch.tensor([[2, 5, 8]]))[0][0]
    wanted = dense(pool(hidden)).tanh()
    found = make_backbone(name, None, 0).module.eval()(torch.tensor([[2, 5, 8, -1, -1]]))
    torch.testing.assert_close(found[0], wanted / wanted.norm())
    (tmp_path / "modules.json").write_text(json.dumps([{"path": "", "type": "models.Router"}]))
    with pytest.raises(ValueError, match="Router"):
        make_backbone(name, None, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "x", "tokens"), [(choice.TEXT_MODEL, "red", 128), (choice.IMAGE_MODEL, PHOTO, 257)]
)
def test_what_is_assumed_before_a_download_holds(model, x, tokens):
    from_hub(model.name.removeprefix("hf:"))
    limit = tokens if isinstance(x, str) else None
    usage = feed(streamcl.create(device="cpu", max_tokens=limit), [(x, "a")]).usage
    assert usage.nbytes_by_item["weights"] == pytest.approx(model.megabytes * 1e6, rel=0.01)
    enough = [streamcl.Budget(round(share * usage.flops_per_prediction)) for share in (1.15, 1)]
    assert [model.is_affordable(budget, tokens) for budget in enough] == [True, False]
