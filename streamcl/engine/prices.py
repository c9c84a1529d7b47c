"""What one update costs at each freeze depth, item by item."""

from streamcl.backbones.trace import Trace
from streamcl.engine.optimizer import Optimizer
from streamcl.engine.parts import Parts
from streamcl.engine.shadow import WeightAverage


def price_updates(
    trace: Trace, parts: Parts, optimizer: Optimizer, average: WeightAverage | None
) -> list[dict[str, int]]:
    """Entry n has n blocks frozen. What varies with the memory is added later."""
    weights = optimizer.parameters
    head_row_flops = 2 * weights["head.weight"].numel()
    head_flops = trace.rows * head_row_flops
    trial_flops = 0
    if parts.trial:
        new, old = parts.stream_rows, parts.trial.candidates
        trial_flops = (
            trace.forward_flops_of(new)
            + trace.backward_flops_of(new)
            + 2 * sum(weight.numel() for weight in weights.values())
            + 2 * trace.forward_flops_of(old)
            + (3 * new + 2 * old) * head_row_flops
        )
    head = [name for name in weights if name.startswith("head.")]
    prices = []
    for depth, backward_flops in enumerate(trace.backward_by_depth):
        live = [f"backbone.{name}" for block in trace.blocks[depth:] for name in block.parameters]
        probes = parts.probe.flops(depth) if parts.probe else 0
        if parts.freezer:
            # The gradient at the features and its squared norm, then each live block's.
            signal_flops = head_flops + 2 * trace.rows * trace.feature_width
            live_weights = sum(weights[name].numel() for name in live)
            probes += signal_flops + 2 * live_weights + parts.freezer.flops()
        prices.append(
            {
                "forward": trace.forward_flops + head_flops,
                "backward": backward_flops + head_flops * (2 if live else 1),
                "optimizer": sum(map(optimizer.flops, live + head)),
                "weight_average": average.flops if average else 0,
                "probes": probes,
                "trials": trial_flops,
                "statistics": parts.readout.flops(trace.rows)
                + parts.objective.flops(trace.rows, len(weights["head.weight"])),
                "adapters": parts.adapter.flops(set(live)) if parts.adapter else 0,
            }
        )
    return prices
