"""FLOPs billed over FLOPs that torch's own operator counter sees, for al-sar on real images."""

from pathlib import Path

from common import parser, print_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from streamcl.command.summary import describe_freezing
from streamcl.data.dataset import Dataset
from streamcl.data.splits import open_splits
from streamcl.data.streams import make_stream


def audit(samples: Dataset, count: int, backbone: str, depth: int | None) -> list[object]:
    budget = streamcl.Budget(updates_per_sample=1)
    learner = streamcl.create(
        "al-sar", backbone=backbone, budget=budget, freeze_depth=depth, seed=1
    )
    # torch's counter cannot see inside the fused attention kernel on a CPU.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for index in range(count):
            learner.learn_one(samples.sample(index), samples.label(index))
    usage, counted = learner.usage, counter.get_total_flops()
    depths = {str(depth): steps for depth, steps in usage.steps_by_freeze_depth.items()}
    return [
        f"adaptive ({describe_freezing(depths)})" if depth is None else depth,
        usage.steps,
        f"{usage.flops / usage.steps / 1e9:.3f}",
        f"{counted / usage.steps / 1e9:.3f}",
        f"{usage.flops / counted:.4f}",
    ]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--backbone", default="resnet32")
    options.add_argument("--blocks", type=int, default=16, help="as `streamcl flops` lists them")
    arguments = options.parse_args()
    train = open_splits(Path(arguments.data)).train
    samples = make_stream(train, "gaussian", seed=1, limit=200).samples
    rows = [audit(samples, 3, arguments.backbone, depth) for depth in range(arguments.blocks + 1)]
    rows.append(audit(samples, len(samples), arguments.backbone, None))
    print_table(["Frozen blocks", "Updates", "Billed GFLOPs an update", "Counted", "Ratio"], rows)


if __name__ == "__main__":
    main()
