"""The transform code, and a memory that trades quality for count."""

import numpy as np
import pytest
import scipy.fft
import torch
from helpers import SHORT_STREAM_SETTINGS, engine_of, feed, make, samples, state_of, tiny_network
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from streamcl import Budget
from streamcl.core.shape import Shape
from streamcl.memory.transform import TransformCode
from streamcl.testing.contract import tensor_nbytes

COMPRESSED = {"storage": "compressed"}


def smooth(shape, seed=0):
    coarse = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    image = Image.fromarray(coarse).resize(shape[1::-1], Image.Resampling.BICUBIC)
    return np.asarray(image)[:, :, : shape[2]]


def fitted(shape):
    (code := TransformCode(shape)).fit(smooth(shape, seed) for seed in range(1, 9))
    return code


def error(code, held, image):
    decoded = code.decode(torch.tensor(held[None]), Shape(*image.shape))[0].numpy()
    return np.abs(decoded - image.astype(float)).mean()


def test_the_transform_is_scipys_cosine_transform():
    image = smooth(shape := Shape(12, 20, 3))
    expected = scipy.fft.dctn(image.transpose(2, 0, 1) - 128.0, norm="ortho")
    assert TransformCode(shape)._transformed(image)[0] == pytest.approx(expected.ravel(), abs=0.01)


@given(st.integers(12, 70), st.integers(12, 70), st.sampled_from([1, 3]))
def test_any_shape_comes_back_and_a_prefix_is_the_shorter_code(height, width, channels):
    code, image = fitted(shape := Shape(height, width, channels)), smooth(shape)
    longest = code.encode(image, shape)
    close = error(code, longest, image)
    code.width //= 2
    assert np.array_equal(code.encode(image, shape), longest[:, : code.width])
    assert close < min(12, error(code, longest[:, : code.width], image) + 0.1)


@pytest.mark.parametrize("seed", range(3))
def test_the_bits_are_those_of_a_logistic_quantiser_with_a_gain_for_each_band(seed):
    code, image = fitted(shape := Shape(24, 32, 3)), smooth(shape, seed)
    scores = (code._transformed(image)[0] / code.spreads).astype(float)
    powers = np.array([np.mean(scores[code.bands == band] ** 2) for band in range(16)])
    gains = np.append(np.floor(np.log2(powers) + 10.5).clip(0, 15), 10).astype(int)
    cells = (127.999 * np.tanh(scores / 2 / 2 ** ((gains[code.bands] - 10) / 2)) + 128).astype(int)
    held = code.encode(image, shape)[0]
    assert held[:8].tolist() == (16 * gains[:8] + gains[8:16]).tolist()
    # A value on a cell's very edge may fall either way.
    assert np.sum(np.unpackbits(held[8:]) != (cells[code.order] & code.steps > 0)) <= 8


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 255, 0)])
def test_colours_unlike_those_that_it_was_fitted_on_survive(colour):
    (code := TransformCode(shape := Shape(32, 32, 3))).fit([np.full(shape, 128, np.uint8)])
    image = np.full(shape, colour, np.uint8)
    assert error(code, code.encode(image, shape), image) < 8


def test_decoding_and_encoding_cost_what_torch_counts():
    code, image = fitted(shape := Shape(40, 20, 3)), smooth(shape)
    with FlopCounterMode(display=False) as counter:
        error(code, code.encode(image, shape), image)
    assert counter.get_total_flops() == 2 * code.flops(shape)


def test_it_stays_raw_while_samples_fit_and_then_holds_eight_times_as_many():
    stream, budget = samples(1100, side=16), Budget("700k", "112KiB")
    learner = feed(make("balanced-er", budget=budget, settings=COMPRESSED), stream[:60])
    raw = learner.usage
    assert np.array_equal(engine_of(learner).memory.store.fields["inputs"][59], stream[59][0])
    assert raw.flops_by_item["encoding"] == 0
    for x, y in stream[60:]:
        learner.learn_one(x, y)
    usage = learner.usage
    assert usage.stored_samples == usage.memory_slots > 6.5 * raw.memory_slots
    assert 0 <= usage.nbytes - tensor_nbytes(learner) < 2048
    assert usage.peak_nbytes <= 112 * 1024
    assert 0 < usage.flops_by_item["encoding"] < usage.flops <= usage.flop_budget == 700_000 * 1100
    store = engine_of(learner).memory.store
    colours = store.read(np.arange(store.size))["inputs"].float().mean((1, 2))
    for index, label in enumerate(learner.classes):
        own = np.mean([x.mean((0, 1)) for x, y in stream if y == label], 0)
        assert (colours[store.labels == index] - torch.tensor(own)).abs().max() < 6


@pytest.mark.parametrize("method", ["default", "der++", "mir", "icarl", "gdumb", "tree-sar"])
def test_every_kind_of_replay_resumes_exactly_from_a_compressed_memory(method, tmp_path):
    stream, budget = samples(190, side=16), Budget("800k", "128KiB")
    settings = SHORT_STREAM_SETTINGS.get(method, {}) | COMPRESSED
    learner = feed(make(method, budget=budget, settings=settings), stream[:170])
    assert learner.usage.nbytes_by_item["codec"] > 0
    learner.save(tmp_path / "saved")
    resumed = streamcl.load(tmp_path / "saved", backbone=tiny_network(), device="cpu")
    assert state_of(feed(resumed, stream[170:])) == state_of(feed(learner, stream[170:]))


def test_colour_that_comes_after_grey_was_compressed_is_kept():
    stream, budget = samples(260, side=16), Budget("700k", "56KiB")
    learner = make("er", budget=budget, image_size=16, settings=COMPRESSED)
    feed(learner, [(x[:, :, 0], y) for x, y in stream[:220]])
    assert learner.usage.nbytes_by_item["codec"] > 0
    store = engine_of(feed(learner, stream[220:])).memory.store
    assert store.shape == (16, 16, 3)
    assert learner.usage.peak_nbytes <= 56 * 1024


def test_the_default_compresses_only_images_under_a_cap_and_augments_by_its_replays():
    def chosen(x, *budget, **settings):
        learner = streamcl.create(budget=Budget(*budget), settings=settings)
        learner.learn_one(x, 0)
        return learner.settings["storage"], learner.settings["augment"]

    image = np.zeros((32, 32, 3), np.uint8)
    assert chosen(image, "40M", "8MiB") == ("compressed", "shift-flip")
    assert chosen(image, "40M", None) == ("raw", "shift-flip")
    assert chosen(image, "1G", "8MiB", storage="raw") == ("raw", "cutout")
    assert chosen([1.0], "1M", "1MiB") == ("raw", "none")
