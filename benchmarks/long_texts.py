"""Short requests inside long or marked-up texts, with no option set."""

import json

import numpy as np

from benchmarks.harness import TEST_SEEDS, Measured, Request, Results
from benchmarks.real_sets import accuracy, rows_of, shuffled, taught

INTENTS, LEARNED, ASKED, OPENING_WORDS = 10, 300, 200, 135
_CELL = '<tr><td align="left" style="font-family: Arial; padding: 0 24px">{}</td></tr>'
MAIL = "<html><head><style>{}</style></head><body><table>{}</table></body></html>"


def long_texts(request: Request) -> Results:
    """Ten of Banking77's intents. The openings are runs of DBpedia's sentences."""
    splits = [rows_of(request.data("real") / "banking77" / f"{s}.csv") for s in ("train", "test")]
    rows = map(json.loads, (request.data("text4") / "test.jsonl").read_text().splitlines())
    words = " ".join(row["text"] for row in rows if row["task"].lower() == "dbpedia").split()
    for seed in request.seeds or TEST_SEEDS:
        rng = np.random.default_rng(seed)
        intents = rng.choice(sorted({y for _, y in splits[0]}), INTENTS, replace=False)
        train, test = (shuffled([r for r in split if r[1] in intents], seed) for split in splits)
        starts = rng.choice(len(words) - OPENING_WORDS, 5)
        openings = [" ".join(words[start : start + OPENING_WORDS]) + " \0" for start in starts]
        cells = _CELL.format("&nbsp;") * 10 + _CELL.format("\0")
        forms = {
            "Alone": ["\0"],
            "In an HTML mail": [MAIL.format("td { margin: 0 } " * 20, cells)],
            "After one opening": openings[:1],
            "After any of five": openings,
        }
        for case in filter(request.wants, forms):
            learned, asked = (
                [(forms[case][rng.integers(len(forms[case]))].replace("\0", x), y) for x, y in some]
                for some in (train[:LEARNED], test[:ASKED])
            )
            yield Measured(case, {"accuracy": accuracy(taught(learned, seed), asked)}, seed)
