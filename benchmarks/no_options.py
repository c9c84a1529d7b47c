"""Texts, photographs, records and tags, with no option set, beside the ten-line rival."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas
from PIL import Image, ImageDraw
from sklearn.metrics import f1_score

import streamcl
from benchmarks import ten_lines
from benchmarks.harness import Measured, Request, Results
from benchmarks.real_sets import (
    accuracy,
    frozen_passes_kept,
    in_processes,
    rival,
    rows_of,
    shuffled,
    split,
    taught,
)

LABELS_ASKED, ASKED_SHARE = 500, 0.1


def beside_kernel(score: Callable, rows: list[tuple], seed: int, **options: object) -> dict:
    learners, half = [], len(rows) // 2
    for method in ("default", "kernel"):
        early = (learner := taught(rows[:half], seed, method=method, **options)).usage.flops
        learner.learn_many(*zip(*rows[half:], strict=True))
        learners.append((score(learner), learner.usage.flops, learner.usage.flops - early))
    (own, flops, late), (kernel, usual, usual_late) = learners
    costs = {"over_kernel": flops / usual, "late_over_kernel": late / usual_late}
    return {"accuracy": own, "kernel": kernel} | costs


def intents(folder: Path, title: str, seed: int) -> Results:
    train, test = rows_of(folder / "train.csv"), rows_of(folder / "test.csv")
    name, _, size = title.partition(", ")
    rows, score = train if "sorted" in size else shuffled(train, seed), partial(accuracy, test=test)
    if size != "few":
        yield Measured(title, beside_kernel(score, rows, seed) | {"rival": rival(rows, test)}, seed)
        return
    for count in (1, 10):
        few = list(pandas.DataFrame(rows).groupby(1).head(count).itertuples(False, None))
        figures = beside_kernel(score, few, seed) | {"rival": rival(few, test)}
        yield Measured(f"{name}, {count} a class", figures, seed)
    if name == "Banking77":
        yield from asking(rows, test, seed)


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


def flowers(folder: Path, title: str, seed: int) -> Results:
    train, test = (split(folder.parents[1], "flowers", part) for part in ("train", "test"))
    figures = beside_kernel(partial(accuracy, test=test), shuffled(train, seed), seed)
    yield Measured(title, figures | {"rival": rival(train, test)}, seed)


def reviews(folder: Path, title: str, seed: int) -> Results:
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
        model = ten_lines.fitted(features[:rows], both.label[:rows], strength=3)
        figures = {"rival": model.score(features[rows:], both.label[rows:])}
        pairs = list(zip(inputs.to_dict("records"), both.label, strict=True))
        score, stream = partial(accuracy, test=pairs[rows:]), shuffled(pairs[:rows], seed)
        yield Measured(case, beside_kernel(score, stream, seed, text_fields=texts) | figures, seed)


def emotions(folder: Path, title: str, seed: int) -> Results:
    """The rival gets the threshold that is best on the test samples."""
    train, test = rows_of(folder / "train.jsonl"), rows_of(folder / "test.jsonl")
    names = sorted({name for _, labels in train for name in labels})

    def hot(lists: list[list[str]]) -> np.ndarray:
        return np.array([[name in labels for name in names] for labels in lists])

    (xs, ys), (asked, truths) = zip(*train, strict=True), zip(*test, strict=True)
    models = [ten_lines.fitted(ten_lines.of_texts(xs), column) for column in hot(ys).T]
    chances = np.array([model.predict_proba(ten_lines.of_texts(asked))[:, 1] for model in models])
    best = max(f1_score(hot(truths), t < chances.T, average="micro") for t in np.arange(2, 11) / 20)

    def score(learner: streamcl.Learner) -> float:
        return f1_score(hot(truths), hot(learner.predict_many(asked)), average="micro")

    figures = beside_kernel(score, shuffled(train, seed), seed, target="labels")
    yield Measured(title, figures | {"rival": best}, seed)


def drawn_arrows(count: int, rng: np.random.Generator) -> Iterator[tuple]:
    for _ in range(count):
        image = Image.new("RGB", (32, 32), tuple(rng.integers(170, 256, 3)))
        (x, y), length, way = rng.integers(12, 21, 2), rng.integers(7, 12), rng.choice([-1, 1])
        pen, ink, tip = ImageDraw.Draw(image), tuple(rng.integers(0, 90, 3)), x + way * length
        pen.line([x - way * length, y, tip, y], ink, 2)
        pen.polygon([tip, y, tip - way * 7, y - 5, tip - way * 7, y + 5], ink)
        yield image, "right" if way > 0 else "left"


def arrows(_: Path, title: str, seed: int) -> Results:
    rows = list(drawn_arrows(1000, np.random.default_rng(seed)))
    yield Measured(title, beside_kernel(partial(accuracy, test=rows[600:]), rows[:600], seed), seed)


SETS = {
    **{
        f"{name}, {size}": (intents, name.lower())
        for name in ("CLINC150", "Banking77")
        for size in ("few", "all", "all, sorted by class")
    },
    "GoEmotions": (emotions, "goemotions"),
    "Reviews": (reviews, "reviews"),
    "Flowers": (flowers, "flowers"),
    "Drawn arrows": (arrows, ""),
}


def on_one_set(title: str, root: Path, seed: int) -> Results:
    measure, name = SETS[title]
    with frozen_passes_kept():
        yield from measure(root / "real" / name, title, seed)


def no_options(request: Request) -> Results:
    """A case is one of `SETS`."""
    return in_processes(request, {title: partial(on_one_set, title) for title in SETS})


def text_speed(request: Request) -> Results:
    """Each text is timed through the bare encoder, in the same precision, and then through us."""
    rows = shuffled(rows_of(request.data("real") / "banking77" / "train.csv"), 1)
    learner, seconds = streamcl.create("kernel", device="cpu"), []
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
