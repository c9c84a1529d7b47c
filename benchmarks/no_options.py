"""Texts, photographs, records and tags, with no option set, beside the ten-line rival.

The backbone is frozen, so its features are kept from one seed to the next. That changes no result.
"""

import logging
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import numpy as np
import pandas
import torch
from PIL import Image, ImageDraw
from sklearn.metrics import f1_score

import streamcl
from benchmarks import ten_lines
from benchmarks.harness import TEST_SEEDS, Measured, Request, Results
from benchmarks.real_sets import (
    accuracy,
    rival,
    rows_of,
    shuffled,
    taught,
)

LABELS_ASKED, ASKED_SHARE = 500, 0.1


def intents(folder: Path, title: str, seeds: list[int]) -> Results:
    train, test = rows_of(folder / "train.csv"), rows_of(folder / "test.csv")
    whole = {"rival": rival(train, test)}  # It depends on no order.
    for seed in seeds:
        stream = pandas.DataFrame(shuffled(train, seed))
        for count in (1, 10):
            few = list(stream.groupby(1).head(count).itertuples(index=False, name=None))
            unnamed = taught(few, seed, method="kernel", settings={"label_names": False})
            figures = {"accuracy": accuracy(taught(few, seed), test)}
            figures |= {"unnamed": accuracy(unnamed, test), "rival": rival(few, test)}
            yield Measured(f"{title}, {count} a class", figures, seed)
        for order, rows in (("all", shuffled(train, seed)), ("all, sorted by class", train)):
            figures = {"accuracy": accuracy(taught(rows, seed), test)}
            yield Measured(f"{title}, {order}", figures | whole, seed)
        if title == "Banking77":
            yield from asking(shuffled(train, seed), test, seed)


def asking(stream: list[tuple], test: list[tuple], seed: int) -> Results:
    """The rival asks by the least margin too, and is fitted again after every 25 labels."""
    learner, by_rival, margins, model = taught([], seed), [], [], None
    for x, y in stream:
        if learner.usage.samples < LABELS_ASKED and learner.wants_label(x, ASKED_SHARE):
            learner.learn_one(x, y)
        if model and len(by_rival) < LABELS_ASKED:
            second, first = np.sort(model.predict_proba(ten_lines.of_texts([x]))[0])[-2:]
            margins.append(first - second)
        is_wanted = not model or margins[-1] <= np.quantile(margins[-100:], ASKED_SHARE)
        if is_wanted and len(by_rival) < LABELS_ASKED:
            by_rival.append((x, y))
            if len(by_rival) % 25 == 0:
                xs, ys = zip(*by_rival, strict=True)
                model = ten_lines.fitted(ten_lines.of_texts(xs), ys)
    first = stream[:LABELS_ASKED]
    for how, own, rows in (
        ("asked for", learner, by_rival),
        ("at random", taught(first, seed), first),
    ):
        figures = {"accuracy": accuracy(own, test), "rival": rival(rows, test)}
        yield Measured(f"Banking77, {LABELS_ASKED} labels {how}", figures, seed)


def flowers(folder: Path, title: str, seeds: list[int]) -> Results:
    train, test = (
        [
            (Image.open(path).copy(), path.parent.name)
            for path in sorted(folder.glob(f"{split}/*/*"))
        ]
        for split in ("train", "test")
    )
    (xs, ys), (asked, truths) = zip(*train, strict=True), zip(*test, strict=True)
    rival = ten_lines.fitted(ten_lines.of_images(xs), ys).score(ten_lines.of_images(asked), truths)
    for seed in seeds:
        own = accuracy(taught(shuffled(train, seed), seed), test)
        yield Measured(title, {"accuracy": own, "rival": rival}, seed)


def reviews(folder: Path, title: str, seeds: list[int]) -> Results:
    """The rival has both texts' vectors, the standardised numbers and one-hot categories."""
    texts = ["title", "review_text"]
    frames = [pandas.read_csv(folder / f"{split}.csv") for split in ("train", "test")]
    both, rows = pandas.concat(frames, ignore_index=True), len(frames[0])
    for case, dropped in ((title, []), (f"{title}, without the rating", ["rating"])):
        inputs = both.drop(columns=["label", *dropped])
        numbers = inputs.select_dtypes("number")
        parts = [ten_lines.of_texts(inputs[name].fillna("").tolist()) for name in texts]
        parts.append((numbers - numbers[:rows].mean()) / numbers[:rows].std())
        parts.append(pandas.get_dummies(inputs.drop(columns=[*texts, *numbers])))
        features = np.hstack(parts, dtype=float)
        rival = ten_lines.fitted(features[:rows], both.label[:rows], strength=3)
        figures = {"rival": rival.score(features[rows:], both.label[rows:])}
        pairs = list(zip(inputs.to_dict("records"), both.label, strict=True))
        for seed in seeds:
            learner = taught(shuffled(pairs[:rows], seed), seed, text_fields=texts)
            yield Measured(case, {"accuracy": accuracy(learner, pairs[rows:])} | figures, seed)


def emotions(folder: Path, title: str, seeds: list[int]) -> Results:
    """The rival gets the threshold that is best on the test samples."""
    train, test = rows_of(folder / "train.jsonl"), rows_of(folder / "test.jsonl")
    names = sorted({name for _, labels in train for name in labels})

    def hot(lists: list[list[str]]) -> np.ndarray:
        return np.array([[name in labels for name in names] for labels in lists])

    (xs, ys), (asked, truths) = zip(*train, strict=True), zip(*test, strict=True)
    models = [ten_lines.fitted(ten_lines.of_texts(xs), column) for column in hot(ys).T]
    chances = np.array([model.predict_proba(ten_lines.of_texts(asked))[:, 1] for model in models])
    rival = max(
        f1_score(hot(truths), t < chances.T, average="micro") for t in np.arange(2, 11) / 20
    )
    for seed in seeds:
        given = hot(taught(shuffled(train, seed), seed, target="labels").predict_many(asked))
        micro, macro = (f1_score(hot(truths), given, average=way) for way in ("micro", "macro"))
        yield Measured(title, {"accuracy": micro, "macro_f1": macro, "rival": rival}, seed)


def drawn_arrows(count: int, rng: np.random.Generator) -> Iterator[tuple]:
    for _ in range(count):
        image = Image.new("RGB", (32, 32), tuple(rng.integers(170, 256, 3)))
        (x, y), length, way = rng.integers(12, 21, 2), rng.integers(7, 12), rng.choice([-1, 1])
        pen, ink, tip = ImageDraw.Draw(image), tuple(rng.integers(0, 90, 3)), x + way * length
        pen.line([x - way * length, y, tip, y], ink, 2)
        pen.polygon([tip, y, tip - way * 7, y - 5, tip - way * 7, y + 5], ink)
        yield image, "right" if way > 0 else "left"


def arrows(_: Path, title: str, seeds: list[int]) -> Results:
    for seed in seeds:
        rows = list(drawn_arrows(1000, np.random.default_rng(seed)))
        yield Measured(title, {"accuracy": accuracy(taught(rows[:600], seed), rows[600:])}, seed)


SETS = {
    "CLINC150": (intents, "clinc150"),
    "Banking77": (intents, "banking77"),
    "GoEmotions": (emotions, "goemotions"),
    "Reviews": (reviews, "reviews"),
    "Flowers": (flowers, "flowers"),
    "Drawn arrows": (arrows, ""),
}


def on_one_set(title: str, root: Path, seeds: list[int]) -> list[Measured]:
    kept, frozen, (measure, name) = {}, Points._frozen, SETS[title]

    def once(points: Points, batch: torch.Tensor) -> torch.Tensor:
        if (key := (batch.shape, batch[:, : points.cut].numpy().tobytes())) not in kept:
            kept[key] = frozen(points, batch)
        return kept[key]

    torch.set_num_threads(1)
    logging.getLogger("streamcl").setLevel(logging.ERROR)
    with mock.patch.object(Points, "_frozen", once), warnings.catch_warnings(action="ignore"):
        return list(measure(root / name, title, seeds))


def no_options(request: Request) -> Results:
    """A case is a data set."""
    seeds = list(request.seeds or TEST_SEEDS)
    with (
        mock.patch.dict("os.environ", OMP_NUM_THREADS="1"),
        ProcessPoolExecutor(request.jobs, get_context("spawn")) as pool,
    ):
        titles = filter(request.wants, SETS)
        for job in [
            pool.submit(on_one_set, title, request.data("real"), seeds) for title in titles
        ]:
            yield from job.result()


def text_speed(request: Request) -> Results:
    """Each text is timed through the bare encoder, in the same precision, and then through us."""
    rows = shuffled(rows_of(request.data("real") / "banking77" / "train.csv"), 1)
    learner, seconds = streamcl.create(device="cpu"), []
    tokenizer, _ = ten_lines.loaded(ten_lines.TEXT_MODEL)
    for x, y in rows[:2000]:
        batch, started = tokenizer(x, return_tensors="pt"), time.perf_counter()
        ten_lines.last_states(ten_lines.TEXT_MODEL, batch)
        passed = time.perf_counter()
        learner.predict_one(x)
        learner.learn_one(x, y)
        seconds.append((passed - started, time.perf_counter() - passed))
    for first, last in ((2, 500), (501, 2000)):
        bare, own = np.mean(seconds[first - 1 : last], 0)
        yield Measured(f"Texts {first:,} to {last:,}", {"ratio": own / bare})
