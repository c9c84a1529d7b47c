"""Real tables in a random order, learned once, beside LightGBM fitted offline on the same rows.

Also sentence vectors, beside the kernel head.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pandas
from sklearn.metrics import roc_auc_score

import streamcl
from benchmarks import ten_lines
from benchmarks.harness import Request, Results
from benchmarks.real import in_parallel

TEST_ROWS, TRAIN_ROWS = 4000, 16_000
ERRORS = {
    "houses": "mean absolute error",
    "bike": "mean absolute error",
    "adult": "1 − AUC",
    "covertype": "errors",
}


def split(path: Path, seed: int) -> tuple[pandas.DataFrame, pandas.DataFrame]:
    """The test rows are always the same. A seed draws the others, and their order."""
    rows = pandas.read_csv(path).drop(columns="dteday", errors="ignore")
    order = np.random.default_rng(0).permutation(len(rows))
    train = np.random.default_rng(seed).permutation(order[TEST_ROWS:])[:TRAIN_ROWS]
    return rows.iloc[train], rows.iloc[order[:TEST_ROWS]]


def errors(name: str, train: pandas.DataFrame, test: pandas.DataFrame, seed: int) -> dict:
    import lightgbm

    (xs, ys), (asked, truth) = ((rows.iloc[:, :-1], rows.iloc[:, -1]) for rows in (train, test))
    is_amount = ys.name == "target"
    learner = streamcl.create(target="number" if is_amount else "class", seed=seed, device="cpu")
    learner.learn_many(xs, ys)
    kind = lightgbm.LGBMRegressor if is_amount else lightgbm.LGBMClassifier
    rival = kind(min_child_weight=1, verbose=-1, n_jobs=1, random_state=seed).fit(xs, ys)
    if name == "adult":
        chances = [shares[1] for shares in learner.predict_proba_many(asked)]
        found = [1 - roc_auc_score(truth, p) for p in (chances, rival.predict_proba(asked)[:, 1])]
    else:
        answers = learner.predict_many(asked), rival.predict(asked)
        found = [np.mean(abs(truth - own) if is_amount else truth != own) for own in answers]
    return {"error": found[0], "lightgbm": found[1], "over_lightgbm": found[0] / found[1]}


def on_test_rows(path: Path, seed: int) -> dict:
    return errors(path.stem, *split(path, seed), seed)


def shuffled_tables(request: Request) -> Results:
    folder = request.data("real")
    cases = {
        f"{name}, {error}": partial(on_test_rows, folder / f"{name}.csv")
        for name, error in ERRORS.items()
    }
    yield from in_parallel(request, cases)


def on_vectors(vectors: tuple[np.ndarray, ...], each: int, seed: int) -> dict:
    xs, ys, asked, truth = vectors
    order = np.random.default_rng(seed).permutation(len(ys))
    chosen = order[pandas.Series(ys[order]).groupby(ys[order]).cumcount() < each]
    found = {}
    for name, options in (("accuracy", {}), ("kernel", {"method": "kernel", "backbone": "linear"})):
        learner = streamcl.create(seed=seed, device="cpu", **options)
        learner.learn_many(xs[chosen], ys[chosen].tolist())
        found[name] = float(np.mean(learner.predict_many(asked) == truth))
    return found


def embeddings(request: Request) -> Results:
    """Banking77 as the 384-value vectors of all-MiniLM-L6-v2."""
    folder, vectors = request.data("real") / "banking77", []
    for name in ("train", "test"):
        rows = pandas.read_csv(folder / f"{name}.csv")
        vectors += ten_lines.of_texts(rows.text.tolist()), rows.label.to_numpy(str)
    cases = {f"{each} a class": partial(on_vectors, tuple(vectors), each) for each in (5, 50)}
    yield from in_parallel(request, cases)
