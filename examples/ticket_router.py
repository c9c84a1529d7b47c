"""A year with a ticket router: it learns, doubts, is corrected, follows a change, and is exported.

python ticket_router.py TEXTS.jsonl [--server] takes lines with a `text` and a `label`, and maybe a
`task`. Those of the task `agnews`, or else all, stand for tickets, and any others are off topic.
With --server, the same calls go to `streamcl serve` over HTTP.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import streamcl


class Remote:
    """The runner's methods, as requests."""

    def __init__(self, state, backbone):
        command = [sys.executable, "-m", "streamcl", "serve", f"--state={state}", "--port=0"]
        options = {"stderr": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([*command, f"--backbone={backbone}"], **options)
        line = next(line for line in self.process.stderr if "Serving on" in line)
        self.url = line.partition("Serving on ")[2].partition(",")[0]

    def call(self, route, body=None):
        data = None if body is None else json.dumps(body).encode()
        with urllib.request.urlopen(self.url + route, data) as answer:
            return json.load(answer)

    def submit(self, x, y, key):
        self.call("/learn", {"x": x, "y": y, "key": key})

    def flush(self):
        while self.status()["queued"]:
            time.sleep(0.05)

    def status(self):
        return self.call("/status")

    def predict_many(self, xs, reject=0):
        answers = self.call(f"/predict?reject={reject}", [{"x": x} for x in xs])
        return [answer["label"] for answer in answers]

    def predict_proba_one(self, x):
        return self.call("/predict", {"x": x})["probabilities"]

    def neighbours(self, x, count):
        return [streamcl.Neighbour(**n) for n in self.call(f"/neighbours?count={count}", {"x": x})]

    def relabel(self, key, label):
        return self.call("/relabel", {"key": key, "label": label})["samples"]

    def forget(self, **what):
        return self.call("/forget", what)["samples"]

    def rename(self, old, new):
        self.call("/rename", {"old": old, "new": new})

    def close(self):
        self.process.terminate()
        self.process.communicate()


def live_a_year(router, tickets, off_topic):
    held, (spring, autumn) = tickets[:100], (tickets[100::2], tickets[101::2])
    texts, teams = [text for text, _ in held], sorted({team for _, team in tickets})

    def teach(season, part, moved):
        for number, (text, team) in enumerate(part):
            router.submit(text, moved.get(team, team), key=f"{season}-{number}")
            if number % 500 == 499:
                router.flush()
        router.flush()
        wanted, status = [moved.get(team, team) for _, team in held], router.status()
        right = sum(a == b for a, b in zip(router.predict_many(texts), wanted, strict=True))
        print(f"After {season}, {right} of {len(held)} new tickets go to the right team.")
        print(f"  The monitor says {status['accuracy']:.0%}, from {status['scored']} tickets.")
        print(f"  Changes of rule so far: {status['rule_changes']}.")

    teach("spring", spring, {})
    sure = sum(max(router.predict_proba_one(text).values()) for text in texts) / len(texts)
    print(f"Its mean confidence is {sure:.0%}.")
    for name, asked in (("tickets", texts), ("off-topic texts", off_topic[:100])):
        refused = router.predict_many(asked, reject=0.05).count(None)
        print(f"It does not know {refused} of {len(asked)} {name}.")

    print("Most like the first ticket:", router.neighbours(spring[0][0], 2))
    print("Relabelled:", router.relabel("spring-1", teams[-1]))
    print("Forgotten at a customer's request:", router.forget(keys=["spring-0"]))
    teach("autumn", autumn, {teams[0]: teams[1], teams[1]: teams[0]})  # Two teams swap their work.
    router.rename(teams[0], teams[1])
    print(f"{teams[0]} has joined {teams[1]}. Forgotten with {teams[-1]}:", end=" ")
    print(router.forget(label=teams[-1]))
    print("Teams now:", list(router.predict_proba_one(texts[0])))


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("texts", type=Path)
    options.add_argument("--server", action="store_true")
    options.add_argument("--backbone", default="hf:sentence-transformers/all-MiniLM-L6-v2")
    options.add_argument("--export", type=Path, default=Path("router-onnx"))
    given = options.parse_args()
    rows = [json.loads(line) for line in given.texts.read_text().splitlines()]
    random.Random(1).shuffle(rows)
    is_ticket = [row.get("task", "agnews").lower() == "agnews" for row in rows]
    tickets = [
        (row["text"], row["label"]) for row, kept in zip(rows, is_ticket, strict=True) if kept
    ]
    off_topic = [row["text"] for row, kept in zip(rows, is_ticket, strict=True) if not kept]
    with tempfile.TemporaryDirectory() as state:
        if given.server:
            router = Remote(state, given.backbone)
        else:
            router = streamcl.Runner(streamcl.create(backbone=given.backbone), state)
        try:
            live_a_year(router, tickets, off_topic)
        finally:
            router.close()
        files = filter(Path.is_file, Path(state).rglob("*"))
        traces = [file.name for file in files if b"spring-0" in file.read_bytes()]
        print("Files that still hold the forgotten ticket's key:", traces)
        streamcl.load(Path(state, "checkpoint.safetensors")).export(given.export, format="onnx")
    print("Exported:", sorted(file.name for file in given.export.iterdir()))


if __name__ == "__main__":
    main()
