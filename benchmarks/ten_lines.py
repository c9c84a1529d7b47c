"""The rival that a user would write in ten lines: a frozen encoder, and a logistic regression."""

from functools import cache

import numpy as np
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import normalize
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

from streamcl.core.devices import CPU, has_native_bf16

TEXT_MODEL, IMAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"
_embedded: dict[str, np.ndarray] = {"": np.zeros(384, np.float32)}


@cache
def loaded(name: str) -> tuple:
    reader = AutoTokenizer if name == TEXT_MODEL else AutoImageProcessor
    return reader.from_pretrained(name), AutoModel.from_pretrained(name).eval()


@torch.inference_mode()
def last_states(name: str, batch: dict) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16, enabled=has_native_bf16(CPU)):
        return loaded(name)[1](**batch).last_hidden_state.float()


def of_texts(texts: list[str]) -> np.ndarray:
    new = sorted(set(texts) - _embedded.keys(), key=lambda text: (len(text), text))
    for some in (new[start : start + 32] for start in range(0, len(new), 32)):
        batch = loaded(TEXT_MODEL)[0](some, padding=True, truncation=True, return_tensors="pt")
        sums = (last_states(TEXT_MODEL, batch) * batch["attention_mask"][..., None]).sum(1)
        _embedded.update(zip(some, normalize(sums).numpy(), strict=True))
    return np.array([_embedded[text] for text in texts])


def of_images(images: list[Image.Image]) -> np.ndarray:
    batches = (loaded(IMAGE_MODEL)[0](image, return_tensors="pt") for image in images)
    return normalize(torch.cat([last_states(IMAGE_MODEL, b)[:, 0] for b in batches])).numpy()


def fitted(features: np.ndarray, labels: list, strength: float = 20) -> LogisticRegression:
    return LogisticRegression(C=strength, max_iter=300).fit(features, labels)
