"""Which engines the compiled path stands in for. Asking imports no compiler."""

from streamcl.engine.interfaces import Readout
from streamcl.engine.loop import Engine
from streamcl.engine.schedule import UpdateSchedule
from streamcl.memory.admission import BalancedFresh
from streamcl.memory.retrieval import FreshFirst
from streamcl.networks.builtin import Mlp
from streamcl.recipes.priors import PriorAdjusted
from streamcl.samples.classes import Classes
from streamcl.samples.label_lists import LabelLists
from streamcl.samples.numbers import Numbers

#: On a wider network torch's own products are faster.
MAX_HIDDEN = 256
#: The credit is counted in 64 bits, in shares of a FLOP as small as a budget's denominator.
MAX_RATE_TERMS, MAX_FLOPS = 2**20, 2**50


def suits(engine: Engine) -> bool:
    parts, network, budget = engine.parts, engine.network, engine.ledger.budget
    if not (type(network.backbone) is Mlp and type(engine.schedule) is UpdateSchedule):
        return False
    step = engine.schedule.train_step
    others = parts.probe, parts.freezer, parts.adapter, parts.selector, parts.stream_rows
    return (
        (network.device.type, network.bf16, parts.optimization.rates.muon) == ("cpu", False, 0)
        and (type(engine.target), type(parts.objective))
        in ((Classes, PriorAdjusted), (Numbers, type(None)), (LabelLists, type(None)))
        and (type(parts.retriever), type(engine.memory.admission), type(parts.readout))
        == (FreshFirst, BalancedFresh, Readout)
        and not (any(others) or step.forced_depth or parts.optimization.augment_head)
        and step.average is not None
        and engine.schedule.survey is not None
        and network.trace.feature_width <= MAX_HIDDEN
        and max((budget.updates_per_sample or 0).as_integer_ratio()) <= MAX_RATE_TERMS
        and (budget.flops_per_sample or 0) <= MAX_FLOPS
    )
