"""FLOPs billed over FLOPs that torch's own operator counter sees, on real samples."""

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import streamcl
from benchmarks.harness import Measured, Request, Results
from streamcl.data.dataset import Dataset
from streamcl.data.splits import open_splits
from streamcl.data.streams import make_stream

VIT = {"backbone": "hf:facebook/dinov2-small", "image_size": 112}
T5 = {"backbone": "hf:google-t5/t5-small"}
#: So that a few samples cross a boundary, and batches of text differ in length.
SHORT = {"batch_size": 4, "segment_samples": 8}


def audit(learner: streamcl.Learner, samples: Dataset, count: int) -> dict[str, float]:
    # torch's counter cannot see inside the fused attention kernel on a CPU.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for index in range(count):
            learner.learn_one(samples.sample(index), samples.label(index))
    usage, counted = learner.usage, counter.get_total_flops()
    return {
        "steps": usage.steps,
        "update_flops": usage.flops / usage.steps,
        "billed_over_counted": usage.flops / counted,
    }


def ledger(request: Request) -> Results:
    images, texts = (
        make_stream(open_splits(request.data(name)).train, "gaussian", seed=1, limit=200).samples
        for name in ("cifar10", "text4")
    )
    options = {"backbone": "resnet32", "budget": streamcl.Budget(updates_per_sample=1), "seed": 1}
    for depth in (0, 5, 11, 16, None):
        learner = streamcl.create("al-sar", freeze_depth=depth, **options)
        frozen = "adaptive" if depth is None else f"{depth} blocks frozen"
        yield Measured(
            f"al-sar on ResNet-32, {frozen}",
            audit(learner, images, 3 if depth is not None else 100),
        )
    cases = [("tree-sar", None, {}), ("tree-sar", 6, {}), ("lb-cl", None, {"seed_samples": 4})]
    for name, backbone, samples in (("DINOv2-small", VIT, images), ("t5-small", T5, texts)):
        options = backbone | {"budget": streamcl.Budget(updates_per_sample="1/4"), "seed": 1}
        for method, depth, own in cases:
            learner = streamcl.create(method, freeze_depth=depth, settings=SHORT | own, **options)
            frozen = f", {depth} blocks frozen" if depth else ""
            yield Measured(f"{method} on {name}{frozen}", audit(learner, samples, 20))
