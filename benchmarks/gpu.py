"""Times on a GPU that need no network and no data. The models have real shapes and random weights.

On a CPU it only rehearses, and compares nothing of interest.
"""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import streamcl
from benchmarks.harness import Measured, Request, Results
from benchmarks.speed import report
from benchmarks.tiny_families import save_family
from benchmarks.turns import Contender, Work, take_turns

Samples = Iterator[tuple[Any, Any]]
ONE_UPDATE = streamcl.Budget(updates_per_sample=1)
BATCH = 256


def images(side: int) -> Samples:
    rng = np.random.default_rng(0)
    while True:
        yield rng.integers(0, 256, (side, side, 3), np.uint8), int(rng.integers(10))


def texts() -> Samples:
    """A letter is a token, so they have 8 to 47."""
    rng = np.random.default_rng(0)
    while True:
        letters = rng.integers(97, 123, rng.integers(8, 48), np.uint8)
        yield letters.tobytes().decode(), int(rng.integers(10))


def rows() -> Samples:
    rng = np.random.default_rng(0)
    while True:
        x = rng.normal(size=8)
        yield dict(zip("abcdefgh", x.tolist(), strict=True)), bool(x[0] > x[1])


def save_minilm(folder: Path) -> None:
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
    save_family("bert", folder, "Text encoder", num_hidden_layers=6, **sizes)


def save_dinov2(folder: Path) -> None:
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.BitImageProcessor().save_pretrained(folder)


def learning(samples: Callable[[], Samples], asks: bool, **options: Any) -> Work:
    learner = streamcl.create(**options)
    for x, y in samples():
        if asks:
            learner.predict_one(x)
        learner.learn_one(x, y)
        yield 0


def answering(samples: Callable[[], Samples], **options: Any) -> Work:
    learner, stream = streamcl.create(**options), samples()
    learner.learn_many(*zip(*islice(stream, 100), strict=True))
    asked = [x for x, _ in islice(stream, BATCH)]
    while True:
        learner.predict_many(asked)
        yield 0


@torch.inference_mode()
def bare(samples: Callable[[], Samples], count: int, folder: str, device: str) -> Work:
    """transformers' own preprocessing and pass, in bf16, with the features read back."""
    model, stream = transformers.AutoModel.from_pretrained(folder).to(device), samples()
    if samples is texts:
        read = partial(transformers.AutoTokenizer.from_pretrained(folder), padding=True)
    else:
        read = transformers.AutoImageProcessor.from_pretrained(folder)
    asked = [x for x, _ in islice(stream, count)]
    while True:
        batch = read(asked if count > 1 else [next(stream)[0]], return_tensors="pt").to(device)
        with torch.autocast(device, torch.bfloat16):
            model(**batch).last_hidden_state[:, 0].cpu()
        yield 0


def graphs(_: Path, device: str) -> Results:
    """One sample and its update, with CUDA graphs and without."""
    contenders, pairs = {}, []
    for method, backbone in (("default", "compact:16"), ("al-sar", "resnet32")):
        start = partial(learning, partial(images, 32), False, method=method, backbone=backbone)
        pairs.append((method, f"{method}, eager"))
        for name in pairs[-1]:
            options = {"budget": ONE_UPDATE, "settings": {"cuda_graphs": name == method}}
            contenders[name] = Contender(partial(start, device=device, **options), 20, 100)
    yield from report(take_turns(contenders, 10), pairs)


def encoder(samples: Callable[[], Samples], folder: Path, device: str, **options: Any) -> Results:
    options |= {"method": "kernel", "backbone": f"hf:{folder}"}
    one, plain = partial(learning, samples, True, **options), partial(bare, samples)
    contenders = {
        "One": Contender(partial(one, device=device), 10, 200),
        "One, bare": Contender(partial(plain, 1, str(folder), device), 10, 200),
        "One, on the CPU": Contender(partial(one, device="cpu"), 10, 20),
        "Many": Contender(partial(answering, samples, device=device, **options), 1, 2),
        "Many, bare": Contender(partial(plain, BATCH, str(folder), device), 1, 2),
    }
    pairs = [("One", "One, bare"), ("One", "One, on the CPU"), ("Many", "Many, bare")]
    yield from report(take_turns(contenders, 10), pairs)


def text(folder: Path, device: str) -> Results:
    """`kernel` on MiniLM's shape: predicting and learning one text, and predicting 256."""
    save_minilm(folder)
    yield from encoder(texts, folder, device)


def photograph(folder: Path, device: str) -> Results:
    """The same on DINOv2-small's shape, at 224 pixels."""
    save_dinov2(folder)
    yield from encoder(partial(images, 224), folder, device, image_size=224)


def adapting(folder: Path, device: str) -> Results:
    """Learning a text and a photograph, with the default's training and trials."""
    for name, samples, save in (
        ("Text", texts, save_minilm),
        ("Photograph", partial(images, 224), save_dinov2),
    ):
        save(folder / name)
        start = partial(
            learning,
            samples,
            False,
            backbone=f"hf:{folder / name}",
            image_size=224 if name == "Photograph" else None,
        )
        places = {name: device, f"{name}, on the CPU": "cpu"}
        contenders = {n: Contender(partial(start, device=at), 40, 8) for n, at in places.items()}
        yield from report(take_turns(contenders, 10), [tuple(places)])


def lessons() -> Samples:
    return ((3 * x, "mice") for x, _ in texts())


def writing(folder: Path, device: str) -> Results:
    """One sample and its update of a small Llama's adapters. Each batch has its own length."""
    save_family("llama", folder, hidden_size=256, head_dim=64, num_hidden_layers=6)
    options = {"target": "text", "backbone": f"hf:{folder}", "budget": ONE_UPDATE}
    start = partial(learning, lessons, False, max_tokens=160, **options)
    places = {"Update": device, "Update, on the CPU": "cpu"}
    contenders = {n: Contender(partial(start, device=at), 5, 10) for n, at in places.items()}
    yield from report(take_turns(contenders, 10), [tuple(places)])


def table(_: Path, device: str) -> Results:
    """Predicting and learning a row, where "auto" puts it and on the GPU."""
    places = {"auto": "auto", "On the GPU": device}
    start = partial(learning, rows, True)
    contenders = {n: Contender(partial(start, device=at), 100, 300) for n, at in places.items()}
    yield from report(take_turns(contenders, 10), [tuple(places)])


COMPARISONS = {run.__name__: run for run in (graphs, text, photograph, adapting, writing, table)}


def gpu(request: Request) -> Results:
    """A case here is one of the comparisons."""
    for name in filter(request.wants, COMPARISONS):
        with tempfile.TemporaryDirectory() as folder:
            for case, figures, _ in COMPARISONS[name](Path(folder), request.device):
                yield Measured(f"{name}: {case}", figures)
