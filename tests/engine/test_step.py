"""The training step against a plain PyTorch loop."""

import copy

import numpy as np
import pytest
import torch
from helpers import engine_of, feed, make, samples
from torch import nn

import streamcl
from streamcl import Budget
from streamcl.engine.augment import AUGMENTS, shift
from streamcl.engine.model.optimizer import Optimizer, Rates
from streamcl.samples.kind import INPUTS

ONE_UPDATE = Budget(updates_per_sample=1)


def test_fused_adam_equals_plain_adam_with_channels_last_and_skipped_weights():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 2, 3))
    fused = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    ours, reference = (
        Optimizer(dict(fused.named_parameters()), Rates(0.01)),
        torch.optim.Adam(plain.parameters(), 0.01),
    )
    for depth in (0, 2, 1, 0, 2):
        x = torch.randn(2, 3, 6, 6)
        live = [name for name, _ in fused[depth:].named_parameters()]
        ours.step(ours.gradients(fused(x).square().sum(), live, False), torch.tensor(1.0))
        plain(x).square().sum().backward(inputs=list(plain[depth:].parameters()))
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())


@pytest.mark.usefixtures("fp32")
@pytest.mark.parametrize("depth", [0, 2, 4])
def test_one_update_has_plain_autograds_gradients_signal_and_fisher(depth):
    """With 16 stored samples and no augmentation, the batch is the whole memory."""
    stream = samples(16)
    budget = Budget(updates_per_sample="1/100")
    learner = make(
        "al", backbone="small", freeze_depth=depth, budget=budget, settings={"augment": "none"}
    )
    state = engine_of(feed(learner, stream))
    plain = copy.deepcopy(state.network)
    list(state.schedule.due().run())

    x = torch.from_numpy(np.stack([image for image, _ in stream])).permute(0, 3, 1, 2)
    features = plain.backbone((x / 255 - 0.5) / 0.25)
    features.retain_grad()
    targets = torch.tensor([learner.classes.index(label) for _, label in stream])
    nn.functional.cross_entropy(plain.head(features), targets).backward()

    freezer = state.parts.freezer
    fisher = [sum(float(p.grad.square().sum()) for p in b.parameters()) for b in plain.backbone[:4]]
    expected = [0] * depth + fisher[depth:] + [float(features.grad.square().sum())]
    assert (freezer.sums / 0.01).tolist() == pytest.approx(expected, rel=1e-3)
    frozen = tuple(f"backbone.block{number}." for number in range(1, depth + 1))
    for name, before in plain.named_parameters():
        assert torch.equal(state.network.get_parameter(name), before) == name.startswith(frozen)
        gradient = before.grad * (not name.startswith(frozen))
        torch.testing.assert_close(state.weights.optimizer.means[name], 0.1 * gradient)


@pytest.mark.usefixtures("fp32")
def test_predictions_come_from_the_moving_average_of_the_weights():
    budget = Budget(updates_per_sample="1/2")
    learner = make("balanced-er", budget=budget, settings={"weight_average": 0.75})
    history = []
    for image, _ in samples(7):
        feed(learner, [(image, "light"), (image // 2, "dark")])
        history.append(copy.deepcopy(engine_of(learner).network.state_dict()))

    expected = copy.deepcopy(engine_of(learner).network)
    # A plain mean of the first four updates, then a quarter of each new one.
    weights = [0.75**3 / 4] * 4 + [0.75**2 / 4, 0.75 / 4, 1 / 4]
    for name, tensor in expected.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(sum(w * past[name] for w, past in zip(weights, history, strict=True)))
    probabilities = list(learner.predict_proba_one(image).values())
    logits = expected({INPUTS: torch.from_numpy(image[None])}, training=False)
    assert probabilities == pytest.approx(logits.softmax(1)[0].tolist(), abs=1e-5)

    learner.learn_one(image, "new")
    rows = (
        engine_of(learner).weights.serving_network.head.weight,
        engine_of(learner).network.head.weight,
    )
    assert torch.equal(rows[0][2], rows[1][2])


def test_frozen_blocks_run_no_backward_pass():
    learner = make(backbone="small", freeze_depth=2, budget=ONE_UPDATE, image_size=8)
    reached = set()
    for index, block in enumerate(engine_of(learner).network.backbone[:4]):

        def watch(_, __, output, index=index):
            output.grad_fn.register_hook(lambda *_: reached.add(index))

        block.register_forward_hook(watch)
    assert feed(learner, samples(10)).usage.steps > 10
    assert reached == {2, 3}


@pytest.mark.parametrize("flip", [False, True])
def test_each_image_gets_its_own_shift_and_flip(flip):
    image = torch.arange(1, 8 * 16 * 3 + 1).remainder(251).byte().view(8, 16, 3)
    padded = nn.functional.pad(image, (0, 0, 2, 2, 1, 1))
    crops = [padded[top : top + 8, left : left + 16] for top in range(3) for left in range(5)]
    crops += [crop.flip(1) for crop in crops] if flip else []
    batch = shift(image.expand(500, 8, 16, 3), np.random.default_rng(0), 1 / 8, flip).images
    assert {x.numpy().tobytes() for x in batch} == {crop.numpy().tobytes() for crop in crops}


@pytest.mark.parametrize("name", AUGMENTS)
@pytest.mark.parametrize("channels", [1, 3])
def test_augmentation_keeps_the_shape_and_leaves_its_input_alone(name, channels):
    images = torch.randint(256, (4, 16, 16, channels), dtype=torch.uint8)
    original = images.clone()
    batch = AUGMENTS[name](images, np.random.default_rng(0)).images
    assert (batch.shape, batch.dtype) == (images.shape, torch.uint8)
    assert torch.equal(images, original)
    assert torch.equal(batch, images) == (name == "none")


@pytest.mark.parametrize("name", ["shift", "crop-flip"])
def test_the_moves_say_what_was_done_to_each_image(name):
    images = torch.zeros(40, 16, 16, 1, dtype=torch.uint8)
    images[:, 6, 5] = 255
    moved, moves = AUGMENTS[name](images, np.random.default_rng(0))
    rows, columns = np.array([6, 5])[:, None] - moves[:, 1:].T * (1 if name == "shift" else 2)
    columns = np.where(moves[:, 0], 15 - columns, columns)
    assert moved.flatten(1).argmax(1).tolist() == (16 * rows + columns).tolist()


@pytest.mark.parametrize(("target", "augment"), [("class", "auto"), ("number", "cutout")])
def test_mirroring_does_not_confuse_left_with_right(target, augment):
    rng, ramp = np.random.default_rng(0), np.linspace(0, 200, 12)
    ways = rng.integers(2, size=400).tolist()
    xs = [(ramp[:: 2 * way - 1] + rng.integers(50, size=(12, 12))).astype(np.uint8) for way in ways]
    learner = streamcl.create(target=target, settings={"augment": augment}, device="cpu")
    learner.learn_many(xs[:350], ways[:350])
    assert np.round(learner.predict_many(xs[350:])).tolist() == ways[350:]
