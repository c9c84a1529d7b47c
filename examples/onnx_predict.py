"""Predict with an ONNX export, and without streamcl.

python onnx_predict.py FOLDER reads a JSON sample from each line of its input: a text, a dict, a
vector, or an image's H×W×C pixels. It prints the probabilities, in the order of labels.json.
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime

folder = Path(sys.argv[1])
card = json.loads((folder / "streamcl.json").read_text())
model = onnxruntime.InferenceSession(folder / "model.onnx")


def columns(features):
    """A number goes to its name's column. A category is a 1 in the column of its name and value."""
    row, shared = np.full(card["features"], np.nan), card["first_shared_column"]
    own = {int(hashed): column for column, hashed in enumerate(card["column_hashes"])}
    for name, value in features.items():
        if value not in (None, ""):
            text, value = (
                (ascii((name, value))[:-1], 1) if isinstance(value, str) else (ascii(name), value)
            )
            digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
            hashed = int.from_bytes(digest, signed=True)
            column = own.get(hashed, shared + hashed % (len(row) - shared))
            row[column] = np.nan_to_num(row[column]) + value
    return row


def inputs(x):
    if "max_tokens" in card:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.encode_special_tokens = True  # A "[SEP]" in the text stays text.
        tokens = tokenizer.encode(x.strip())
        return {"input_ids": [tokens.ids], "attention_mask": [tokens.attention_mask]}
    if "features" in card:
        return {"features": np.array([columns(x) if isinstance(x, dict) else x], np.float64)}
    return {"images": np.array([x], np.uint8)}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(model.run(None, inputs(json.loads(line)))[0][0].tolist()))
