"""Run every method, seeded, under two commits on this machine, and compare what comes out.

    python benchmarks/identical.py 68c4a97            # that commit against the working tree
    python benchmarks/identical.py 68c4a97 HEAD --only icarl

A restructuring must leave the probabilities, the ledger and the checkpoint identical. The cases use
only the public interface, so that they run under any release.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
WORDS = "[PAD] [UNK] red green blue one two three cat dog fox".split()
ASPECTS = ("probabilities", "flops", "nbytes", "checkpoint")
#: So that 150 samples cross boundaries, and use every kind of state.
SHORT = {"rank": 2, "kept_segments": 3, "segment_samples": 30, "candidates": 12}
SHORT |= {"random_features": 24, "buffer": 24, "validation_samples": 6, "search_samples": 30}
#: Beside every method on every kind of sample: paths that the defaults do not take.
VARIANTS = [
    ("default", "own", {"precision": "bf16"}, {}),
    ("default", "named", {}, {"budget": {"flops_per_sample": "2M", "memory": "unlimited"}}),
    ("default", "vit", {}, {"budget": {"flops_per_sample": "2M", "memory": "2MiB"}, "fixed": True}),
    ("default", "vectors", {}, {}),
    ("al-sar", "own", {"augment": "randaugment", "similarity_groups": 4, "muon_rate": 0.03}, {}),
    ("al-sar", "named", {"admission": "reservoir"}, {"freeze_depth": 2}),
    ("icarl", "own", {}, {"tasks": True}),
    ("seq-lora", "vit", {"replay": "fresh"}, {}),
    ("inc-lora", "vit", {"segments": "new-classes", "weight_average": 0.9}, {}),
    ("lb-cl", "vit", {"replay": "uniform", "injection": "triplets", "freezing": True}, {}),
    ("tree-lora", "vit", {"arm": "random"}, {"tasks": True}),
    ("artihippo", "vit", {"prompts": True, "placement": "value"}, {"tasks": True}),
    ("artihippo", "vit", {"path": "adapt"}, {"budget": {"memory": "96KiB"}}),
    ("artihippo", "vit", {}, {"budget": {"memory": "100KiB"}, "tasks": True}),
]


def cases() -> Iterator[tuple[str, str, dict, dict]]:
    import streamcl

    for method in streamcl.methods():
        for kind in ("own", "named", "vit", "text", "dicts"):
            yield method, kind, {}, {}
    yield from VARIANTS


def stream_of(kind: str) -> list:
    """Twenty classes that arrive one after another. A named network gets images of mixed forms."""
    import numpy as np

    rng, stream = np.random.default_rng(0), []
    for place in range(150):
        label = int(rng.integers(1 + place * 20 // 150))
        if kind == "text":
            x = " ".join(rng.choice(WORDS[2 + label % 7 :][:3], rng.integers(2, 14)))
        elif kind == "dicts":
            x = {"size": label + rng.normal(), "colour": WORDS[label % 5], f"key{place % 9}": 1}
        elif kind == "vectors":
            x = rng.normal(label, 1, 5)
        else:
            mixed = (6, 6, 1) if place < 20 else (12, 10, 3) if place % 7 == 0 else (8, 8, 3)
            x = (11 * label + rng.integers(40, size=mixed if kind == "named" else (8, 8, 3))) % 256
            x = x.astype(np.uint8)
        stream.append((x, f"c{label}"))
    return stream


def backbone_of(kind: str, folder: Path, fixed: bool) -> object:
    import torch
    from timm.models import VisionTransformer
    from torch import nn

    torch.manual_seed(0)
    if kind == "vit":
        vit = VisionTransformer(8, 4, num_classes=0, embed_dim=16, depth=2, num_heads=2)
        return vit.requires_grad_(not fixed)
    if kind == "own":
        return nn.Sequential(
            *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(32, 12)),
        )
    if kind == "text" and not (folder / "config.json").exists():
        import transformers
        from tokenizers import Tokenizer, models, pre_tokenizers

        tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        transformers.TokenizersBackend(tokenizer_object=tokenizer).save_pretrained(folder)
        config = transformers.DistilBertConfig(
            vocab_size=len(WORDS), dim=16, hidden_dim=32, n_layers=2, n_heads=2
        )
        transformers.AutoModel.from_config(config).save_pretrained(folder)
    return {"text": f"hf:{folder}", "named": "compact:4"}.get(kind, "mlp:8")


def measure(method: str, kind: str, settings: dict, options: dict, folder: Path) -> dict:
    import streamcl

    def create(settings: dict) -> streamcl.Learner:
        return streamcl.create(
            method,
            backbone=backbone_of(kind, folder, options.get("fixed", False)),
            budget=streamcl.Budget(**options.get("budget", budget)),
            seed=1,
            device="cpu",
            freeze_depth=options.get("freeze_depth"),
            settings=settings,
            **{"text": {"max_tokens": 12}, "named": {"image_size": 8}}.get(kind, {}),
        )

    budget = {"updates_per_sample": 0.3, "memory": {"own": "40KiB"}.get(kind, "600KiB")}
    layers = {"layers": "all"} if "lora" in method or method in ("lb-cl", "tree-sar") else {}
    try:
        known = create(layers).settings
    except ValueError:  # The method does not take this kind of backbone.
        return {}
    short = {name: value for name, value in SHORT.items() if name in known}
    if "path" in settings:  # Then nothing reads it.
        del short["search_samples"]
    learner, stream = create({"precision": "fp32"} | layers | short | settings), stream_of(kind)
    found = {aspect: [] for aspect in ASPECTS}
    for place, (x, y) in enumerate(stream):
        task = place // 50 if options.get("tasks") else None
        learner.learn_one(x, y, task=task)
        usage = asdict(learner.usage)
        found["flops"].append([value for name, value in usage.items() if "flop" in name])
        found["nbytes"].append([value for name, value in usage.items() if "byte" in name])
        if place % 10 == 9:
            found["probabilities"].append(learner.predict_proba_one(stream[place // 2][0]))
    learner.save(folder / "learner")
    found["checkpoint"] = tensor_bytes(folder / "learner")
    digests = {aspect: json.dumps(found[aspect], sort_keys=True).encode() for aspect in ASPECTS}
    return {aspect: hashlib.sha256(text).hexdigest() for aspect, text in digests.items()}


def tensor_bytes(path: Path) -> dict[str, str]:
    from safetensors.numpy import load_file

    # Before version 6, a memory's inputs were saved as "images".
    tensors = {name.replace("/images", "/inputs"): t for name, t in load_file(path).items()}
    return {name: hashlib.sha256(t.tobytes()).hexdigest() for name, t in tensors.items()}


def record(tree: Path, only: str, out: Path) -> None:
    import torch

    import streamcl

    assert Path(streamcl.__file__).is_relative_to(tree), streamcl.__file__
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        chosen = (case for case in cases() if only in case[0])
        found = {" ".join(map(str, case)): measure(*case, Path(folder)) for case in chosen}
    out.write_text(json.dumps(found))


def started(commit: str | None, only: str, folder: Path) -> subprocess.Popen:
    """None is the working tree."""
    folder.mkdir()
    if commit:
        archive = subprocess.check_output(["git", "archive", commit, "streamcl"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    tree = folder if commit else ROOT.resolve()
    command = [sys.executable, __file__, str(tree), "--only", only, "--record", folder / "found"]
    quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    return subprocess.Popen(command, env=os.environ | quiet | {"PYTHONPATH": str(tree)})


def compare(before: dict, after: dict) -> int:
    ran, differing = [case for case in before if before[case]], 0
    for case in ran:
        if changed := [a for a in ASPECTS if before[case][a] != after.get(case, {}).get(a)]:
            differing += 1
            print(f"{case}: {', '.join(changed)} differ")
    methods = len({case.split()[0] for case in ran})
    print(f"{len(ran) - differing} of {len(ran)} cases are identical, over {methods} methods.")
    return int(differing > 0)


def main() -> int:
    arguments = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    arguments.add_argument("before", help="a commit")
    arguments.add_argument("after", nargs="?", help="another; the default is the working tree")
    arguments.add_argument("--only", default="", help="methods whose names hold this text")
    arguments.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    given = arguments.parse_args()
    if given.record:
        record(Path(given.before), given.only, given.record)
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, name).resolve() for name in ("before", "after")]
        workers = list(map(started, (given.before, given.after), [given.only] * 2, folders))
        if any([worker.wait() for worker in workers]):  # noqa: C419 (both must end)
            return 2
        return compare(*(json.loads((folder / "found").read_text()) for folder in folders))


if __name__ == "__main__":
    sys.exit(main())
