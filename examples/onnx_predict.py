"""Predict with an ONNX export, and without streamcl.

python onnx_predict.py FOLDER reads a JSON sample from each line of its input: a text, a dict, a
vector, or an image's H×W×C pixels. It prints the probabilities, in the order of labels.json.
Where streamcl.json has a threshold, a sample's labels are those that reach it.
"""

import hashlib
import json
import re
import sys
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import onnxruntime

folder = Path(sys.argv[1])
card = json.loads((folder / "streamcl.json").read_text())
model = onnxruntime.InferenceSession(folder / "model.onnx")


def hashed(text):
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def flattened(name, value):
    """A list's strings are categories of its own name. All else in it goes by its place."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from flattened(f"{name}.{key}", inner)
    elif isinstance(value, list):
        yield name, {item for item in value if isinstance(item, str) and item}
        for place, item in enumerate(value):
            yield from () if isinstance(item, str) else flattened(f"{name}.{place}", item)
    else:
        yield name, value


def spelled_numbers(text, rule):
    """By what follows the name in its hash: the number, or the time, that a string spells."""
    cell, found = " ".join(text.split()).lower().replace("−", "-"), {}
    has_a_point = "," not in cell
    if money := re.fullmatch(rule["money"], cell):
        cell, has_a_point = money[3] or money[1] + money[2], bool({*"$£¥₹"} & {*cell})
    for mark, pattern in rule["numbers"].items():
        if (match := re.fullmatch(pattern, cell)) and (
            money or not re.fullmatch(rule["code"], cell)
        ):
            found[mark] = float(cell.replace(match["by"] or "_", "").replace(",", "."))
    if len({*found.values()}) == 1 or (found and has_a_point):
        return {"": number} if abs(number := next(iter(found.values()))) <= 1e30 else {}
    with suppress(ValueError):
        time = datetime.fromisoformat(cell.upper() if cell[4:5] == "-" else "")
        return {
            "": time.replace(tzinfo=time.tzinfo or UTC).timestamp(),
            " hour": time.hour + time.minute / 60 + time.second / 3600,
            " weekday": time.weekday(),
            " day of the year": time.timetuple().tm_yday,
        }
    return {}


def amounts(features, own):
    """By hash: a number under its name's, and a category or a word under its name's and its own."""
    rule, spelling, words = card.get("words"), card.get("spelled"), []
    for name, value in (pair for item in features.items() for pair in flattened(*item)):
        numbers = {}
        if isinstance(value, set):
            yield from ((hashed(ascii((name, one))[:-1]), 1) for one in value)
        elif isinstance(value, str) and value:
            yield hashed(ascii((name, value))[:-1]), 1
            if rule and re.search(rule["divider"], value):
                found = {
                    word.casefold() for word in re.findall(rule["pattern"], value)[: rule["most"]]
                }
                words += [hashed(ascii((name, word))[:-1]) for word in found - {value}]
            if spelling and len(value) <= spelling["longest"]:
                numbers = spelled_numbers(value, spelling)
        elif value not in (None, "") and value == value:
            numbers = {"": value}
        for part, number in numbers.items():
            key = hashed(ascii(name) + part)
            # The complement of its hash marks a name whose numbers are categories.
            yield (hashed(f"{key}={number + 0.0!r}"), 1) if ~key in own else (key, number)
    yield from ((word, len(words) ** rule["power"]) for word in words)


def columns(features):
    row, shared = np.full(card["features"], np.nan), card["first_shared_column"]
    own = {int(key): column for column, key in enumerate(card["column_hashes"])}
    for key, amount in amounts(features, own):
        column = own.get(key, shared + key % (len(row) - shared))
        row[column] = np.nan_to_num(row[column]) + amount
    return row


def spelled(text, tokenizer):
    """In an unknown word, unknown characters become their names; or else all are set apart."""

    def name(sign):
        is_known = card["unknown"] not in tokenizer.encode(sign).ids
        return sign if is_known else f" {unicodedata.name(sign, hex(ord(sign))).lower()} "

    found = tokenizer.encode(text)
    spans = {
        at for id, at in zip(found.ids, found.offsets, strict=True) if id == card.get("unknown")
    }
    for start, end in sorted(spans, reverse=True):
        word = "".join(map(name, old := text[start:end]))
        text = text[:start] + (" ".join(old) if word == old else word) + text[end:]
    return text


def tokens(text, suffix=""):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.encode_special_tokens = True  # A "[SEP]" in the text stays text.
    text = spelled(text, tokenizer)
    ids = tokenizer.encode(text).ids if text else [0, 0]
    return {f"input_ids{suffix}": [ids], f"attention_mask{suffix}": [[int(bool(text))] * len(ids)]}


def inputs(x):
    if "text_fields" in card:
        given = {}
        for place, name in enumerate(card["text_fields"]):
            given |= tokens((x.pop(name, None) or "").strip(), f"_{place}")
        return given | {"features": np.array([columns(x)])}
    if "max_tokens" in card:
        return tokens(x.strip())
    x = {"text": x.strip()} if isinstance(x, str) else x
    if "features" in card:
        return {"features": np.array([columns(x) if isinstance(x, dict) else x], np.float64)}
    return {"images": np.array([x], np.uint8)}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(model.run(None, inputs(json.loads(line)))[0][0].tolist()))
