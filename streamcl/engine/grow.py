"""The training step along a task's path, with the search for that path before it."""

from dataclasses import asdict, replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from streamcl.backbones.trace import Trace
from streamcl.budget.ledger import Ledger
from streamcl.core.labels import Label
from streamcl.core.part import Part, State
from streamcl.core.runtime import download, upload
from streamcl.engine.graphs import Feed
from streamcl.engine.network import CosineHead, Network
from streamcl.engine.optimizer import ADAM_FLOPS_PER_WEIGHT, Optimizer
from streamcl.engine.parts import Parts
from streamcl.engine.step import Trainer
from streamcl.growth.layers import PRETRAINED, Path
from streamcl.growth.plan import Room, add_if_it_fits, plan_search
from streamcl.growth.prices import Prices
from streamcl.growth.search import Search
from streamcl.growth.tasks import OpenTask, Task
from streamcl.memory.retrieval import FreshFirst
from streamcl.memory.task_buffer import TaskBuffer

#: Saved credit is spent at no more than this many times the budget's rate.
CATCH_UP = 3
#: A task whose classes seldom repeat begins after this many samples for each validation slot.
LONGEST_WAIT = 4


class Grower(Trainer):
    """A task is buffered, searched for, trained, and at its end fixed for good.

    With neither `search` nor `path`, it is still being buffered.
    """

    memory: TaskBuffer

    def __init__(self, network: Network, trace: Trace, parts: Parts) -> None:
        if not (parts.bank and parts.growth and parts.segments):
            raise TypeError("growing a network needs a bank, rules and segments")
        self.bank, self.rules, self.segments = parts.bank, parts.growth, parts.segments
        self.finished: list[Task] = []
        self.open = OpenTask(self.bank.token_shape, trace.feature_width)
        self.task_id: Label | None = None
        self.search: Search | None = None
        self.path: Path | None = None
        network.head = self.head = CosineHead(trace.feature_width).to(network.device)
        super().__init__(network, trace, parts, None)

    @property
    def features_are_fixed(self) -> bool:
        return False

    @property
    def is_buffered(self) -> bool:
        """Whether it waits for `begin`."""
        if self.search or self.path or not self.open.counts.any():
            return False
        slots, held = self.rules.validation_samples, self.memory.held.size
        if self.rules.path != "search":
            return bool(self.open.samples >= 2 * slots)
        return held == slots or bool(held and self.open.samples >= LONGEST_WAIT * slots)

    def tasks(self) -> list[Task]:
        """The finished tasks, then the open one as it would be if it ended now."""
        return [*self.finished, self._as_task()]

    def announce(self, label: int, task: Label | None) -> None:
        self.task_id = task
        self.open.samples += 1
        self.open.arrived[label] = True
        self.memory.holds_out = not (self.search or self.path)

    def close(self) -> None:
        task = self._as_task()
        self.bank.drop_candidates(but=task.path)
        self.bank.freeze()
        self.open.restart(was_first=not self.finished)
        self.finished.append(task)
        self.search = self.path = None
        self.head.weight.detach().zero_()
        self.memory.clear()
        self._follow_candidates()
        self._reprice()

    def begin(self, rate: float, room: Room, rng: Generator) -> None:
        """Make the task's candidates. `rate` is the FLOPs that a sample brings."""
        bank, rules = self.bank, self.rules
        if rules.prompts and room.take(bank.costs.width):
            bank.add_prompt(len(self.finished))
        if rules.path == "search":
            compares = rules.sampling == "prior" and bool(self.finished)
            prices = (
                self.full_flops(),
                self.path_prices.of_pass(bank.pretrained_path, self.memory.held.size),
            )
            flops = rules.search_samples * rate
            self.search = plan_search(bank, self._nearest(), compares, flops, prices, room, rng)
            if self.search and compares:
                tokens = self.open.first_tokens, self.open.pretrained_tokens
                self.search.compared(bank.pretrained_path, _cosines(*tokens), anchors=False)
        if not self.search:
            self.path = list(bank.pretrained_path)
            for block in range(len(self.path) if rules.path == "adapt" else 0):
                self.path[block] = add_if_it_fits(bank, block, PRETRAINED, room, rng) or PRETRAINED
        self._follow_candidates()

    def spend(self, ledger: Ledger, rng: Generator) -> None:
        least_credit = ledger.credit - CATCH_UP * ledger.rate(self.full_flops())
        while ledger.covers(self.flops_to_change()) and ledger.credit > least_credit:
            store, search = self.memory.store, self.search
            slots = self.open.wanted(store.labels, store.column("embedded"), self.trace.rows)
            if len(slots):
                self._embed(slots, ledger)
            elif self.path:
                with self.bank.recording() as tokens:
                    self._step_along(self.path, ledger, rng)
                self.open.observe_update(tokens)
            elif not search:
                return
            elif search.to_compare:
                self._compare(search, ledger)
            elif search.steps_done < search.steps:
                self._step_along(search.to_train(rng), ledger, rng)
                search.steps_done += 1
            else:
                self._evolve(search, ledger, rng)

    def full_flops(self) -> int:
        """An update that adapts every pretrained layer."""
        return self.path_prices.full

    def flops_to_change(self) -> int:
        """No piece of work costs more, and it never falls."""
        return self.path_prices.most + FreshFirst.flops_per_slot * self.rules.buffer

    def prediction_flops(self) -> int:
        """Without a task id, at the dearest task's price."""
        tasks = self.tasks()
        centroids = sum(task.centroids.numel() for task in tasks)
        routing = self.trace.forward_flops_of(1) + 2 * centroids if self.finished else 0
        forward = self.bank.costs.forward
        return routing + max(forward(self.bank.uses(t.path), 1) + 2 * t.head.numel() for t in tasks)

    def tables(self) -> dict[str, Part]:
        return super().tables() | {"open_task": self.open}

    def nbytes_by_item(self, class_rows: int) -> dict[str, int]:
        held, experts = super().nbytes_by_item(class_rows), self.bank.nbytes
        held["weights"] -= experts
        records = sum(task.nbytes for task in self.finished)
        return held | {"adapters": experts + records + (self.search.nbytes if self.search else 0)}

    def state_dict(self) -> State:
        growth = {
            "bank": self.bank.structure(),
            "finished": {str(number): vars(task) for number, task in enumerate(self.finished)},
            "task_id": self.task_id,
            "search": self.search and asdict(self.search),
            "path": self.path,
        }
        return super().state_dict() | {"growth": growth}

    def load_state_dict(self, state: State) -> None:
        growth, device = state["growth"], self.network.device
        self.bank.rebuild(growth["bank"])
        self.finished = [Task.from_data(task, device) for task in growth["finished"].values()]
        self.task_id, self.path = growth["task_id"], growth["path"]
        self.search = growth["search"] and Search.from_data(growth["search"])
        self._follow_candidates()
        self._reprice()
        super().load_state_dict(state)

    @property
    def _prompt(self) -> int | None:
        """The open task's, if it has one."""
        number = len(self.finished)
        return number if str(number) in self.bank.prompts.offsets else None

    def _as_task(self) -> Task:
        """Until a path has a score or an update, the centroids answer on pretrained features."""
        state, search, device = self.open, self.search, self.network.device
        classes = upload(np.flatnonzero(state.counts), device)
        centroids = normalize(state.sums[classes])
        tokens = (state.tokens if state.updates else state.pretrained_tokens).clone()
        path = self.bank.pretrained_path
        task = Task(
            self.task_id,
            int(state.samples),
            path,
            self._prompt,
            classes,
            centroids,
            centroids,
            tokens,
        )
        rows = self.head.weight.detach()
        if search and search.paths:
            path = search.ranked(self.rules.tolerance)[0]
        elif self.path and rows.any():
            path = self.path
        else:
            return replace(task, head=centroids.clone())
        classes = rows.any(1).nonzero().flatten().clone()
        return replace(task, path=path, classes=classes, head=rows[classes])

    def _nearest(self) -> dict[int, Path]:
        """The finished tasks' paths, by the cosine of the mean centroids."""
        if not self.finished:
            return {}
        means = torch.stack([task.centroids.sum(0) for task in self.finished])
        order = np.argsort(_cosines(means, -self.open.sums.sum(0, keepdim=True)), kind="stable")
        return {number: self.finished[number].path for number in order.tolist()}

    @torch.no_grad()
    def _pass(self, images: Tensor, path: Path, prompt: int | None = None) -> tuple[Tensor, Tensor]:
        """The features and the mean tokens."""
        self.bank.select(path, prompt)
        with self.bank.recording() as tokens:
            return self.network.features(images, training=False), tokens

    def _embed(self, slots: np.ndarray, ledger: Ledger) -> None:
        store, path = self.memory.store, self.bank.pretrained_path
        ledger.pay({"statistics": self.path_prices.of_pass(path, len(slots))})
        features, tokens = self._pass(store.read(slots), path)
        self.open.observe_pretrained(features, store.labels[slots], tokens)
        store.column("embedded")[slots] = True

    def _compare(self, search: Search, ledger: Ledger) -> None:
        task, held = self.finished[search.to_compare.pop(0)], self.memory.held
        ledger.pay({"search": self.path_prices.of_pass(task.path, held.size)})
        _, tokens = self._pass(held.images[: held.size], task.path, task.prompt)
        search.compared(task.path, _cosines(task.tokens, tokens))

    @torch.no_grad()
    def _evolve(self, search: Search, ledger: Ledger, rng: Generator) -> None:
        tolerance, held = self.rules.tolerance, self.memory.held
        if path := search.to_score(tolerance, rng):
            ledger.pay({"search": self.path_prices.of_pass(path, held.size)})
            features, _ = self._pass(held.images[: held.size], path)
            labels = upload(held.labels.astype(np.int64), features.device)
            probabilities = self.head.padded(features, self._active(labels)).softmax(1)
            fitness = float(probabilities.gather(1, labels[:, None]).mean())
            search.scored(path, fitness, self.path_prices.of_path(path))
            return
        self.search, self.path = None, search.ranked(tolerance)[0]
        self.bank.drop_candidates(but=self.path)
        moments = self.optimizer.state_dict()
        self._follow_candidates()
        self.optimizer.load_state_dict(moments)
        self.memory.release(rng)

    def _follow_candidates(self) -> None:
        trained = {name: self.network.get_parameter(name) for name in self._live_weights(0)}
        self.optimizer = Optimizer(trained, self.parts.rates)

    def _step_along(self, path: Path, ledger: Ledger, rng: Generator) -> None:
        self.bank.select(path, None if self.search else self._prompt)
        self.step(ledger, rng)

    def _live_weights(self, depth: int) -> list[str]:
        """Those that the path does not run get no gradient, and so no step."""
        return [name for name, weight in self.network.named_parameters() if weight.requires_grad]

    def _logits(self, features: Tensor, feed: Feed) -> Tensor:
        self.head.start_rows(features, feed["targets"])
        return super()._logits(features, feed)

    def _price(self, depth: int, length: int) -> dict[str, int]:
        price = self.path_prices.of_step(self.bank.selected, self.bank.prompts.choice is not None)
        price |= self._varying_price()
        return {"search": sum(price.values())} if self.search else price

    def _reprice(self) -> None:
        head_weights = self.head.weight.numel()
        self.path_prices = Prices(self.bank, self.rules, head_weights, ADAM_FLOPS_PER_WEIGHT)


def _cosines(first: Tensor, second: Tensor) -> list[float]:
    return download(cosine_similarity(first, second)).tolist()
