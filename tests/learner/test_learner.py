import enum
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import events, feed, image_of, make, samples, state_of, tiny_network
from PIL import Image
from torch import nn

import streamcl

IMAGE = image_of(0, np.random.default_rng(0))


def test_it_answers_before_learning_and_before_any_update():
    learner = make(budget=streamcl.Budget(flops_per_sample=1))
    assert learner.predict_one(IMAGE) is None
    assert learner.predict_proba_one(IMAGE) == {}
    assert learner.predict_many([IMAGE, IMAGE]) == [None, None]
    feed(learner, [(IMAGE, "a"), (IMAGE, "b"), (IMAGE, "c")])
    assert learner.usage.steps == 0
    probabilities = learner.predict_proba_one(IMAGE)
    assert list(probabilities) == ["a", "b", "c"]
    assert sum(probabilities.values()) == pytest.approx(1, abs=1e-12)


def test_labels_come_back_as_given(tmp_path):
    class Animal(str, enum.Enum):  # noqa: UP042
        DOG = "dog"

    given = ["cat", "1", 10**30, -1, np.bool_(True), 1, np.int64(7), torch.tensor(8), Animal.DOG]
    feed(make(), [(IMAGE, label) for label in given]).save(tmp_path / "saved")
    labels = list(
        streamcl.load(tmp_path / "saved", backbone=tiny_network()).predict_proba_one(IMAGE)
    )
    assert repr(labels) == repr(["cat", "1", 10**30, -1, True, 7, 8, "dog"])


def test_every_form_of_an_image_gives_the_same_answer():
    learner = feed(make(), samples(40))
    tensor = torch.from_numpy(IMAGE).permute(2, 0, 1)
    picture = Image.fromarray(IMAGE)
    upside_down = picture.rotate(180)
    upside_down.getexif()[0x0112] = 3
    for form in (picture, picture.convert("RGBA"), upside_down, tensor, tensor / 255):
        assert learner.predict_proba_one(form) == learner.predict_proba_one(IMAGE)
    grey = IMAGE[:, :, 0]
    for form in (grey[:, :, None], np.dstack([grey] * 3), Image.fromarray(grey * np.uint16(257))):
        assert learner.predict_proba_one(form) == learner.predict_proba_one(grey)


def test_it_keeps_no_reference_to_the_callers_image_or_module():
    module, buffer = tiny_network(), np.empty_like(IMAGE)

    def reused():
        for image, _ in samples(40):
            buffer[:] = image
            yield buffer

    learner = make(backbone=module)
    learner.learn_many(reused(), [label for _, label in samples(40)])
    assert state_of(learner) == state_of(feed(make(), samples(40)))
    torch.testing.assert_close(module.state_dict(), tiny_network().state_dict(), rtol=0, atol=0)


def test_slots_take_the_smaller_of_the_images_size_and_the_input_size():
    learner = make(image_size=16, budget=streamcl.Budget(memory="64KiB"))
    grey = np.full((8, 8), 9, np.uint8)
    for image, slot_nbytes in (
        (grey, 64),
        (IMAGE, 192),
        (np.zeros((40, 12), np.uint8), 16 * 12 * 3),
    ):
        learner.learn_one(image, "a")
        usage = learner.usage
        assert usage.nbytes_by_item["samples"] == usage.memory_slots * slot_nbytes
    assert usage.stored_samples == 3
    assert usage.peak_nbytes <= 64 * 1024
    assert (learner._session.state.snapshot()["state"]["tables"]["store"]["inputs"][0] == 9).all()


def test_predict_many_keeps_the_order_of_mixed_sizes():
    learner = feed(make(budget=streamcl.Budget(updates_per_sample=1)), samples(100) * 3)
    rng = np.random.default_rng(0)
    images = [image_of(index, rng, side) for index, side in ((2, 7), (0, 30), (3, 7), (1, 8))]
    assert learner.predict_many(images) == ["c2", "c0", "c3", "c1"]


def test_a_huge_first_image_asks_for_image_size():
    with pytest.raises(ValueError, match="set image_size"):
        make().learn_one(np.zeros((1080, 1920, 3), np.uint8), "a")


def test_a_growing_head_keeps_its_weights_and_optimizer_state():
    learner = make("balanced-er", budget=streamcl.Budget(updates_per_sample="1/4"))
    feed(learner, [(image_of(i % 16, np.random.default_rng(i)), i % 16) for i in range(48)])

    def tensors():
        state = learner._session.state.snapshot()["state"]
        tables = {"weights": state["network"], **state["optimizer"]}
        return {(kind, name): t.clone() for kind in tables for name, t in tables[kind].items()}

    before = tensors()
    learner.learn_one(IMAGE, 16)
    grown = tensors()
    assert len(grown["weights", "head.weight"]) == 32
    assert before["means", "head.weight"].abs().sum(1).all()
    for key, old in before.items():
        assert torch.equal(grown[key][: len(old)] if old.ndim else grown[key], old), key
    feed(learner, [(IMAGE, 16)] * 8)
    assert not torch.equal(
        tensors()["weights", "head.weight"][16], grown["weights", "head.weight"][16]
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_does_not_matter(mode):
    with mode():
        learner = feed(make(backbone="small", budget=None), samples(20))
    expected = feed(make(backbone="small", budget=None), samples(20) * 2)
    assert state_of(feed(learner, samples(20))) == state_of(expected)


def test_a_copy_goes_on_like_the_original():
    learner = feed(make(settings={"augment": "none"}), samples(30))
    twin = pickle.loads(pickle.dumps(learner))
    assert state_of(feed(twin, samples(30))) == state_of(feed(learner, samples(30)))


def test_bf16_is_used_only_where_it_is_native(cpu_has):
    for native in (False, True):
        cpu_has("bf16" if native else "fp32")
        module, seen = tiny_network(), []
        module[3].register_forward_hook(lambda _, __, out, seen=seen: seen.append(out.dtype))
        learner = feed(make(backbone=module), samples(60))
        assert seen[-1] == (torch.bfloat16 if native else torch.float32)
        assert np.isfinite(list(learner.predict_proba_one(IMAGE).values())).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "alsar"}, "Did you mean 'al-sar'"),
        ({"backbone": "resnet"}, "Did you mean 'resnet32'"),
        ({"backbone": "timm:resnet_18"}, "Close names: resnet18"),
        ({"backbone": 3}, "name or a torch.nn.Module"),
        ({"backbone": nn.LazyLinear(4)}, "lazy layers"),
        ({"budget": "cifar10-smal"}, "Did you mean 'cifar10-small'"),
        ({"device": "tpu"}, "unknown device"),
        ({"device": "cuda:99"}, "not available"),
        ({"freeze_depth": 7}, "from 0 to 6"),
        ({"image_size": 0}, "image_size must be"),
        ({"seed": 1.5}, "seed must be an integer"),
        ({"settings": {"learningrate": 1}}, "Did you mean 'learning_rate'"),
        ({"settings": {"learning_rate": float("nan")}}, "learning_rate must be a finite number"),
        ({"settings": {"augment": "mixup"}}, "unknown augment"),
        ({"settings": {"cuda_graphs": "maybe"}}, "cuda_graphs"),
        ({"settings": {"similarity_groups": -1}}, "similarity_groups"),
    ],
)
def test_bad_options_are_refused_by_name(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        streamcl.create(**options)


def test_imports_are_light():
    program = """
import sys
sys.modules.update(river=None, fvcore=None, prometheus_client=None)
import streamcl, streamcl.command.cli
streamcl.Budget("1M")
assert not {"torch", "numpy", "matplotlib", "pyarrow"} & set(sys.modules)
import numpy
learner = streamcl.create("al-sar")
learner.learn_one(numpy.zeros((8, 8), "uint8"), "works")
print(learner.predict_one(numpy.zeros((8, 8), "uint8")))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "works\n"


def test_overlapping_calls_take_turns():
    stream = events(300)
    xs, learner = [x for x, _ in stream], feed(streamcl.create(), stream)
    expected = list(map(learner.predict_proba_one, xs))

    def ask(step):
        return [learner.predict_proba_one(x) for x in xs[::step] * 20]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, (1, -1))) == [expected * 20, expected[::-1] * 20]
        calls = [lambda: feed(learner, stream), lambda: ask(7), lambda: pickle.dumps(learner)] * 3
        list(pool.map(lambda call: call(), calls))
    assert (learner.usage.samples, learner.usage.stored_samples) == (1200, 1200)


def test_whole_floats_are_labels():
    learner = streamcl.create()
    learner.learn_many(np.eye(2), np.array([1.0, 0.0]))
    learner.learn_one([1, 0], np.float32(1))
    assert [(label, type(label)) for label in learner.classes] == [(1, int), (0, int)]


@pytest.mark.parametrize(
    ("ys", "cause"),
    [
        ({0: "a", 1: "b"}, "not be a dict"),
        ({"a", "b"}, "not be a set"),
        (b"ab", "one string"),
        (["a", ""], "must not be empty"),
        (["a", " "], "must not be empty"),
        ([1.0, float("nan")], "It is missing"),
    ],
)
def test_labels_that_would_be_misread_are_refused(ys, cause):
    learner = streamcl.create()
    with pytest.raises((TypeError, ValueError), match=cause):
        learner.learn_many(np.eye(2), ys)
    assert learner.usage.samples == 0
