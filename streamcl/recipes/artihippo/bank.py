"""All the experts and prompts of one backbone: adding, choosing, pricing and fixing them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from numpy.random import Generator
from torch import Tensor, nn

from streamcl.core.devices import upload
from streamcl.core.rng import seeded
from streamcl.core.state import State
from streamcl.networks.low_rank import Form, LowRank
from streamcl.networks.trace import Trace
from streamcl.recipes.artihippo.costs import Use, measure
from streamcl.recipes.artihippo.layers import PRETRAINED, SKIP, ExpertLayer, Gate, Path, TaskTokens


class Bank:
    """A candidate is an expert that still trains. Only the open task has any."""

    def __init__(self, backbone: nn.Module, trace: Trace, form: Form) -> None:
        self.backbone = backbone
        self.form = form
        self.layers = [m for m in backbone.modules() if isinstance(m, ExpertLayer)]
        self.gates = [m for m in backbone.modules() if isinstance(m, Gate)]
        (self.prompts,) = (m for m in backbone.modules() if isinstance(m, TaskTokens))
        self.costs = measure(backbone, trace, form.rank)
        for gate, block in zip(self.gates, self.costs.blocks, strict=True):
            gate.tuple_length = block.tuple_length
        names = (name for name, _ in backbone.named_parameters())
        self.has_class_token = any(
            name.endswith(("cls_token", "class_embedding")) for name in names
        )
        self.pretrained_path = [PRETRAINED] * len(self.layers)

    @property
    def token_shape(self) -> tuple[int, int]:
        return len(self.layers), self.layers[0].out_features

    @property
    def nbytes(self) -> int:
        holders = (self.prompts, *(layer.experts for layer in self.layers))
        return sum(weight.nbytes for holder in holders for weight in holder.parameters())

    def select(self, path: Path, prompt: int | None = None) -> None:
        self.prompts.choice = prompt
        for layer, gate, choice in zip(self.layers, self.gates, path, strict=True):
            layer.choice, gate.closed = choice, choice == SKIP

    def uses(self, path: Path) -> list[Use | None]:
        return [
            None if choice == SKIP else Use(len(layer.lineage(choice)) - 1, _trains(layer, choice))
            for layer, choice in zip(self.layers, path, strict=True)
        ]

    def max_updates(self) -> list[int]:
        """For each block, the most low-rank updates that a candidate could run."""
        return [
            max(len(layer.lineage(n)) for n in layer.parents if not _trains(layer, n))
            for layer in self.layers
        ]

    def candidate_weights(self, path: Path) -> list[Tensor]:
        return [
            weight
            for layer, choice in zip(self.layers, path, strict=True)
            if _trains(layer, choice)
            for weight in layer.expert(choice).parameters()
        ]

    def size(self, block: int, parent: int | None) -> int:
        """The weights that `add` would add."""
        inputs, outputs = self.layers[block].in_features, self.layers[block].out_features
        return (inputs + 1) * outputs if parent is None else self.form.rank * (inputs + outputs)

    @torch.no_grad()
    def add(self, block: int, parent: int | None, rng: Generator) -> int:
        """A candidate that starts equal to its parent or, with none, at random."""
        layer = self.layers[block]
        number = max(layer.parents) + 1
        expert = self._attach(layer, number, parent)
        if isinstance(expert, LowRank):
            expert.restart(rng)
        else:
            drawn = rng.uniform(-1, 1, expert.weight.shape) / layer.in_features**0.5
            expert.weight.copy_(upload(drawn, expert.weight.device))
            expert.bias.zero_()
        return number

    def add_prompt(self, number: int) -> None:
        offset = self.layers[0].weight.new_zeros(self.costs.width)
        self.prompts.offsets[str(number)] = nn.Parameter(offset)

    def drop_candidates(self, but: Path) -> None:
        for layer, kept in zip(self.layers, but, strict=True):
            for number in [n for n in layer.parents if n != kept and _trains(layer, n)]:
                del layer.parents[number], layer.experts[str(number)]

    def freeze(self) -> None:
        self.backbone.requires_grad_(False)

    @contextmanager
    def recording(self) -> Iterator[Tensor]:
        """One pass's mean class token at each plastic layer's output; zeros where skipped."""
        tokens = self.layers[0].weight.new_zeros(self.token_shape)

        def keep(block: int, layer: nn.Module, inputs: object, output: Tensor) -> None:
            chosen = output[:, :1] if self.has_class_token else output
            tokens[block] = chosen.detach().float().mean((0, 1))

        with ExitStack() as hooks:
            for block, layer in enumerate(self.layers):
                hooks.enter_context(layer.register_forward_hook(partial(keep, block)))
            yield tokens

    def structure(self) -> State:
        """What `rebuild` needs before the network's weights can be loaded."""
        return {
            "experts": [
                [block, number, parent, _trains(layer, number)]
                for block, layer in enumerate(self.layers)
                for number, parent in layer.parents.items()
                if number != PRETRAINED
            ],
            "prompts": [[int(n), p.requires_grad] for n, p in self.prompts.offsets.items()],
        }

    def rebuild(self, structure: State) -> None:
        for block, number, parent, trains in structure["experts"]:
            self._attach(self.layers[block], number, parent).requires_grad_(trains)
        for number, trains in structure["prompts"]:
            self.add_prompt(number)
            self.prompts.offsets[str(number)].requires_grad_(trains)

    def _attach(self, layer: ExpertLayer, number: int, parent: int | None) -> LowRank | nn.Linear:
        shape = layer.in_features, layer.out_features
        with seeded(0):
            expert = nn.Linear(*shape) if parent is None else LowRank(*shape, self.form)
        layer.experts[str(number)], layer.parents[number] = expert.to(layer.weight.device), parent
        return expert


def _trains(layer: ExpertLayer, number: int) -> bool:
    return number > PRETRAINED and next(layer.expert(number).parameters()).requires_grad
