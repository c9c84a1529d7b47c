"""FLOPs billed over FLOPs that torch's own operator counter sees, on real samples."""

import argparse
from pathlib import Path

from common import print_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from streamcl.command.summary import describe_freezing
from streamcl.data.dataset import Dataset
from streamcl.data.splits import open_splits
from streamcl.data.streams import make_stream

VIT = {"backbone": "hf:facebook/dinov2-small", "image_size": 112}
T5 = {"backbone": "hf:google-t5/t5-small"}
#: So that a few samples cross a boundary, and batches of text differ in length.
SHORT = {"batch_size": 4, "segment_samples": 8}


def audit(learner: streamcl.Learner, samples: Dataset, count: int) -> list[object]:
    # torch's counter cannot see inside the fused attention kernel on a CPU.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for index in range(count):
            learner.learn_one(samples.sample(index), samples.label(index))
    usage, counted = learner.usage, counter.get_total_flops()
    depths = {str(depth): steps for depth, steps in usage.steps_by_freeze_depth.items()}
    return [
        learner.plan,
        describe_freezing(depths),
        usage.steps,
        f"{usage.flops / usage.steps / 1e9:.3f}",
        f"{counted / usage.steps / 1e9:.3f}",
        f"{usage.flops / counted:.4f}",
    ]


def every_depth(samples: Dataset, backbone: str, blocks: int) -> list[list[object]]:
    options = {"backbone": backbone, "budget": streamcl.Budget(updates_per_sample=1), "seed": 1}
    return [
        audit(streamcl.create("al-sar", freeze_depth=depth, **options), samples, count)
        for depth, count in [*((depth, 3) for depth in range(blocks + 1)), (None, len(samples))]
    ]


def adapters(samples: Dataset) -> list[list[object]]:
    options = T5 if isinstance(samples.sample(0), str) else VIT
    options = options | {"budget": streamcl.Budget(updates_per_sample="1/4"), "seed": 1}
    cases = [("tree-sar", None, {}), ("tree-sar", 6, {}), ("lb-cl", None, {"seed_samples": 4})]
    rows = []
    for method, depth, settings in cases:
        learner = streamcl.create(method, freeze_depth=depth, settings=SHORT | settings, **options)
        rows.append(audit(learner, samples, 20))
    return rows


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--data", type=Path, required=True, help="images or, for T5, texts")
    options.add_argument("--adapters", action="store_true", help="on a ViT or T5, not al-sar")
    options.add_argument("--backbone", default="resnet32", help="al-sar's")
    options.add_argument("--blocks", type=int, default=16, help="as `streamcl flops` lists them")
    arguments = options.parse_args()
    samples = make_stream(open_splits(arguments.data).train, "gaussian", seed=1, limit=200).samples
    if arguments.adapters:
        rows = adapters(samples)
    else:
        rows = every_depth(samples, arguments.backbone, arguments.blocks)
    header = ["Learner", "Freezing", "Updates", "Billed GFLOPs an update", "Counted", "Ratio"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
