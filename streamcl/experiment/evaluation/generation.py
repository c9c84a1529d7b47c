"""Anytime evaluation of written answers. A test sample's class is its task."""

from collections import Counter
from typing import Any

import numpy as np

from streamcl.core.chat import as_one_text
from streamcl.core.prompt import Prompt
from streamcl.core.state import State
from streamcl.data.dataset import Dataset
from streamcl.data.streams import Stream
from streamcl.experiment.evaluation.anytime import AnytimeEvaluator, curve_point
from streamcl.experiment.evaluation.examiner import Entrant
from streamcl.samples.answers import Answers, exact_match
from streamcl.samples.labels import Label

#: For each task, this many prompts go into the result with their answers.
EXAMPLES_PER_TASK = 3
MAX_EXAMPLES = 60


class GenerationEvaluator(AnytimeEvaluator):
    """It also tests the untouched model, before the first sample."""

    def __init__(
        self, test: Dataset, stream: Stream, every: int, state: State | None = None
    ) -> None:
        super().__init__(test, stream, every, state)
        self.points, self.knowledge_points = sorted({0, *self.points}), set()

    def evaluate(self, learner: Entrant, position: int) -> None:
        test, record, tasks_end = self.test, self.record, [task.end for task in self.tasks]
        seen = (self.class_first_seen <= position) & (self.class_sizes > 0)
        asked = np.flatnonzero(seen[test.classes] | (position in (0, *tasks_end)))
        answers = list(map(str, learner.predict_many(map(test.sample, asked.tolist()))))
        truths = [str(test.target(index)) for index in asked.tolist()]
        scores, matches = (
            np.array(list(map(measure, answers, truths)), float)
            for measure in (Answers.score, exact_match)
        )
        sums, exact = (
            np.bincount(test.classes[asked], found, len(seen)) for found in (scores, matches)
        )
        by_group = np.bincount(self.groups[asked], scores, self.members.shape[1]).tolist()

        record.position = position
        record.predictions += len(asked)
        record.last_correct = sums.tolist()
        record.task_rows += [by_group] * tasks_end.count(position)
        record.written |= {"exact": exact.tolist(), "examples": self._examples(asked, answers)}
        if not position:
            record.written |= {
                "untouched": sums.tolist(),
                "untouched_exact": exact.tolist(),
                "first_row": by_group,
            }
        if position in self.curve_points and seen.any():
            score, match = (
                float(np.mean(found[seen] / self.class_sizes[seen])) for found in (sums, exact)
            )
            record.curve.append(
                curve_point(learner, position, score, int(seen.sum())) | {"exact_match": match}
            )

    def summary(self) -> dict[str, Any]:
        summary, written, sizes = super().summary(), self.record.written, self.class_sizes
        for row in summary["per_class_accuracy"]:
            index = self.class_indices[row["label"]]
            keys = {
                "exact_match": "exact",
                "untouched": "untouched",
                "untouched_exact_match": "untouched_exact",
            }
            row |= {name: written[key][index] / int(sizes[index]) for name, key in keys.items()}
        if (tasks := summary["tasks"]) and not tasks["undefined"]:
            totals = self.members @ np.bincount(self.groups, minlength=self.members.shape[1])
            untouched = (self.members @ written["first_row"])[totals > 0] / totals[totals > 0]
            tasks["forward_transfer"] -= float(untouched[1:].mean())
        return summary | {
            "score": "rouge_l",
            "exact_match": self.record.curve[-1]["exact_match"],
            "untouched": float(
                np.mean([row["untouched"] for row in summary["per_class_accuracy"]])
            ),
            "examples": written["examples"],
            "knowledge": None,
        }

    def _examples(self, asked: np.ndarray, answers: list[str]) -> list[dict[str, str]]:
        test, examples, counts = self.test, list[dict[str, str]](), Counter[Label]()
        for index, answer in zip(asked.tolist(), answers, strict=True):
            counts[task := test.label(index)] += 1
            if counts[task] <= EXAMPLES_PER_TASK and len(examples) < MAX_EXAMPLES:
                prompt = test.sample(index)
                text = (
                    "[image] " * len(prompt.images) + as_one_text(prompt.turns)
                    if isinstance(prompt, Prompt)
                    else str(prompt)
                )
                texts = str(task), text, str(test.target(index)), answer
                keys = "task", "prompt", "expected", "generated"
                examples.append({key: value[:1000] for key, value in zip(keys, texts, strict=True)})
        return examples
