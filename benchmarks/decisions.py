"""Weights, thresholds, intervals, explanations, and asking for labels."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas
from river import conf
from sklearn.metrics import roc_auc_score

import streamcl
from benchmarks import real_sets
from benchmarks.harness import Request, Results
from benchmarks.real import in_parallel
from streamcl.samples.words import without

RARE, ASKED_SHARE, COVERAGE = 0.06, 0.05, 0.9
#: One stream's difference is mostly chance, so each seed averages this many.
ASKING_STREAMS = 8
EXPLAINED, TEXTS_LEARNED = 100, 1000


def table(path: Path, seed: int | None, rare: float | None = None) -> tuple[list[dict], list]:
    """Shuffled, unless the seed is None. With `rare`, the class 1 is thinned to that share."""
    rows = pandas.read_csv(path).drop(columns="dteday", errors="ignore")
    rows = rows if seed is None else rows.sample(frac=1, random_state=seed)
    ys = rows.pop(rows.columns[-1]).to_numpy()
    if rare:
        share = rare / (1 - rare) * (1 - ys.mean()) / ys.mean()
        kept = (ys == 0) | (np.random.default_rng(seed).random(len(ys)) < share)
        rows, ys = rows[kept], ys[kept]
    return rows.to_dict("records"), ys.tolist()


def chances(learner: streamcl.Learner, xs: list) -> np.ndarray:
    return np.array([shares.get(1, 0) for shares in learner.predict_proba_many(xs)])


def coin(options: dict, seed: int) -> dict:
    rng, learner = np.random.default_rng(seed), streamcl.create(seed=seed, **options)
    heads = rng.integers(2, size=5000)
    learner.learn_many(rng.normal(size=(5000, 3)), heads, weights=1 + 3 * heads)
    return {"reached": chances(learner, rng.normal(size=(1000, 3))).mean()}


def at_threshold(path: Path, rare: float | None, wanted: dict, seed: int) -> dict:
    xs, ys = table(path, seed, rare)
    learner, cut = streamcl.create(seed=seed), len(ys) // 2
    learner.learn_many(xs[:cut], ys[:cut])
    acts, truths = chances(learner, xs[cut:]) >= learner.threshold(1, **wanted), np.array(ys[cut:])
    return {"reached": truths[acts].sum() / (acts if "precision" in wanted else truths).sum()}


def parts_of_a_line(seed: int) -> dict:
    rng, learner = np.random.default_rng(seed), streamcl.create(target="number", seed=seed)
    rows = pandas.DataFrame(rng.normal(size=(5000, 8)), columns=list("abcdefgh"))
    learner.learn_many(rows, 3 * rows.a - rows.b + rng.normal(0, 0.1, len(rows)))
    asked = pandas.DataFrame(rng.normal(size=(EXPLAINED, 8)), columns=rows.columns)
    found = pandas.DataFrame(map(learner.explain, asked.to_dict("records")))
    true = asked * [3, -1, 0, 0, 0, 0, 0, 0]
    is_ranked = list(learner.importances())[:2] == ["a", "b"]
    return {
        "reached": (found - true).abs().sum().sum() / true.abs().sum().sum() if is_ranked else 1
    }


def removal(root: Path, name: str, seed: int) -> dict:
    """The fall in the answer's probability without the first three, over that without any three."""
    if name.endswith(".csv"):
        rows = list(zip(*table(root / "real" / name, seed), strict=True))
        train, test = rows[EXPLAINED:16_000], rows[:EXPLAINED]
        learner = real_sets.taught(train, seed)
    else:
        train, test = (
            real_sets.shuffled(real_sets.split(root, name, part), seed)
            for part in ("train", "test")
        )
        learner = real_sets.taught(train[:TEXTS_LEARNED], seed, method="kernel")
    rng, falls = np.random.default_rng(seed), []
    for x, _ in test[:EXPLAINED]:
        names, label = list(learner.explain(x)), learner.predict_one(x)
        left = [
            without(x, [word.casefold() for word in gone])
            if isinstance(x, str)
            else {key: value for key, value in x.items() if key not in gone}
            for gone in ([], names[:3], rng.permutation(names)[:3])
        ]
        whole, *lower = (shares[label] for shares in learner.predict_proba_many(left))
        falls.append(whole - np.array(lower))
    first, others = np.mean(falls, 0)
    return {"reached": first / others}


def decisions(request: Request) -> Results:
    real = request.data("real")
    cases = {
        "A fair coin whose heads weigh 4 (0.8)": partial(coin, {}),
        "The same at a horizon of 1 (0.8)": partial(coin, {"horizon": 1}),
        "y = 3a − b: the error of `explain`, as a share (0.15)": parts_of_a_line,
    }
    for title, rare in (("adult", None), ("adult with 6% positives", RARE)):
        for name, share in (
            ("precision", 0.5),
            ("precision", 0.8),
            ("recall", 0.5),
            ("recall", 0.9),
        ):
            case = f"{title}: {name} on later rows ({share})"
            cases[case] = partial(at_threshold, real / "adult.csv", rare, {name: share})
    for name in ("adult.csv", "covertype.csv", "banking77", "sst2"):
        case = f"{name.removesuffix('.csv')}: the fall without the first three, over any three (3)"
        cases[case] = partial(removal, real.parent, name)
    yield from in_parallel(request, cases)


def covered(path: Path, shuffles: bool, seed: int) -> dict:
    """Asked before each label, and scored after the first 1,000 rows."""
    own = streamcl.create(target="number", seed=seed, horizon=None if shuffles else 1)
    regressor = streamcl.RiverRegressor(seed=seed, horizon=own.horizon)
    rival, rows = conf.RegressionJackknife(regressor, COVERAGE), []
    for x, y in zip(*table(path, seed if shuffles else None), strict=True):
        if own.usage.samples >= 1000:
            theirs, (low, high) = (
                rival.predict_one(x, with_interval=True),
                own.predict_interval_one(x),
            )
            rows.append(
                (own.predict_one(x), low <= y <= high, high - low, y in theirs, theirs.width)
            )
        own.learn_one(x, y)
        rival.learn_one(x, y)
    rows = np.array(sorted(rows))
    thirds = np.array([third.mean(0) for third in np.array_split(rows, 3)])
    return {
        "coverage": [thirds[:, 1].min(), thirds[:, 1].max()],
        "rival_coverage": [thirds[:, 3].min(), thirds[:, 3].max()],
        "over_rival": rows[:, 2].mean() / rows[:, 4].mean(),
    }


def intervals(request: Request) -> Results:
    real = request.data("real")
    cases = {
        f"{name}, {order}": partial(covered, real / f"{name}.csv", order == "shuffled")
        for name in ("bike", "houses")
        for order in ("shuffled", "in order, at a horizon of 1")
    }
    yield from in_parallel(request, cases)


def asked_for(path: Path, seed: int) -> dict:
    found = []
    for stream in range(seed * ASKING_STREAMS, (seed + 1) * ASKING_STREAMS):
        xs, ys = table(path, stream, RARE)
        cut, rng = 2 * len(ys) // 3, np.random.default_rng([stream, 1])
        asking, at_random = streamcl.create(seed=stream), streamcl.create(seed=stream)
        for x, y in zip(xs[:cut], ys[:cut], strict=True):
            if asking.wants_label(x, ASKED_SHARE):
                asking.learn_one(x, y)
            if rng.random() < ASKED_SHARE:
                at_random.learn_one(x, y)
        own, other = chances(asking, xs[cut:]), chances(at_random, xs[cut:])
        found.append(
            [
                roc_auc_score(ys[cut:], own),
                roc_auc_score(ys[cut:], other),
                own.mean() / np.mean(ys[cut:]),
            ]
        )
    return dict(zip(("roc_auc", "random_auc", "over_true"), np.mean(found, 0), strict=True))


def asking(request: Request) -> Results:
    case = "adult with 6% positives, and 5% of its labels"
    yield from in_parallel(request, {case: partial(asked_for, request.data("real") / "adult.csv")})
