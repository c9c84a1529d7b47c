"""Short streams of every kind that CUDA graphs take. They drift, so every statistic moves."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

import streamcl

SAMPLES, WIDTH = 240, 16


class Case(NamedTuple):
    method: str
    inputs: str
    target: str

    def learner(self, device: str, **settings: Any) -> streamcl.Learner:
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            # The built-in network would take its own route on a CPU.
            own = nn.Sequential(nn.Linear(WIDTH, 16), nn.ReLU())
        return streamcl.create(
            self.method,
            target=self.target,
            backbone="compact:4" if self.inputs == "images" else own,
            budget=streamcl.Budget(updates_per_sample=1, memory="256KiB"),
            max_features=WIDTH if self.inputs == "dicts" else None,
            seed=1,
            device=device,
            settings={"precision": "fp32", **settings},
        )

    def stream(self) -> list[tuple[Any, Any]]:
        rng, rows = np.random.default_rng(0), []
        for number in range(SAMPLES):
            x = rng.normal(number / 100, 1 + number / SAMPLES, WIDTH)
            level = int(np.clip(2 * x[0], -1 - number // 20, number // 20))
            y = {
                "class": level,
                "labels": [level, *["high"] * int(x[1] > 1)],
                "number": 100 + 20 * x[0],
            }
            pixels = np.resize(128 + 20 * x[:3], (8, 8, 3)).clip(0, 255).astype(np.uint8)
            inputs = {"images": pixels, "vectors": x, "dicts": dict(enumerate(x[:6]))}
            rows.append((inputs[self.inputs], y[self.target]))
        return rows


#: `default` on dicts keeps a vocabulary on the host, and so uses no graphs.
CASES = {
    f"{method}, {inputs}, {target}": Case(method, inputs, target)
    for method, inputs in (("default", "images"), ("default", "vectors"), ("al-sar", "dicts"))
    for target in ("class", "number", "labels")
}
