"""One conformance check over many families of models, each against transformers' own results."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

import streamcl
from benchmarks.tiny_families import AUTO_CLASSES, KINDS, save_family
from streamcl.learner.public import session_of
from streamcl.samples.prompts import NEXT

ANSWER_TOKENS, SIDES, LENGTHS = 6, (16, 32), (3, 90)
_SETTINGS = {"rank": 2, "batch_size": 2, "learning_rate": 0.003, "precision": "fp32"}
_aten = torch.ops.aten
#: torch's counter lacks all but the last, which it charges too much where there are groups.
FORMULAS = {
    _aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: sdpa_flop_count(
        q, k, v
    ),
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, q, k, v, *a, **b: (
        2 * sdpa_flop_count(q, k, v)
    ),
    _aten.linalg_solve_triangular: lambda a, b, *_, **__: math.prod(b) * a[-1],
    _aten._grouped_mm: lambda a, b, *_, **__: 2 * math.prod(a) * b[-1],
    _aten.convolution_backward: lambda output, _, weight, *rest, **__: (
        2 * sum(rest[-1][:2]) * math.prod(output) * math.prod(weight[1:])
    ),
}


class Classifier:
    """A family under test. Its `own` methods use transformers alone."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder, self.kind, self.rng = folder, kind, np.random.default_rng(0)

    def options(self, long: bool) -> dict[str, Any]:
        size = (
            {"image_size": SIDES[long]} if self.kind == "Vision" else {"max_tokens": (8, 96)[long]}
        )
        config = transformers.AutoConfig.from_pretrained(self.folder)
        layers = "all" if hasattr(config, "num_stages") else "attention"
        return size | {"settings": _SETTINGS | {"readout": "head", "layers": layers}}

    def lessons(self, long: bool) -> list[tuple[Any, str]]:
        if self.kind == "Vision":
            shape = SIDES[long], SIDES[long], 3
            return [(self.rng.integers(0, 256, shape, np.uint8), y) for y in ("no", "yes")]
        return [("a" * LENGTHS[long], "no"), ("b" * (LENGTHS[long] - 2), "yes")]

    def load(self, folder: Path) -> Any:
        config = transformers.AutoConfig.from_pretrained(folder)
        config = getattr(config, "vision_config", config) if self.kind == "Vision" else config
        config.update({"mask_ratio": 0.0})
        return AUTO_CLASSES[self.kind].from_pretrained(folder, config=config)

    def own_features(self, model: Any, x: Any) -> Tensor:
        if self.kind != "Vision":
            ids = transformers.AutoTokenizer.from_pretrained(self.folder)(x, return_tensors="pt")
            return model(**ids).last_hidden_state[0].mean(0)
        pixels = transformers.AutoImageProcessor.from_pretrained(self.folder)(
            x, return_tensors="pt"
        )
        output = model(**pixels, interpolate_pos_encoding=True)
        by_class_token = model.config.model_type in ("vit", "vit_mae")
        return output.last_hidden_state[0, 0] if by_class_token else output.pooler_output[0]

    def outputs(self, learner: streamcl.Learner) -> tuple[Tensor, dict[str, Tensor]]:
        """Of the two newest samples, as one padded batch."""
        engine = session_of(learner).state.engine
        fields = engine.inputs.collated(engine.memory.latest(2).fields)
        return engine.network.features(fields, training=False), fields

    def is_as_own(self, learner: streamcl.Learner, model: Any, lessons: list) -> bool:
        own = torch.stack([self.own_features(model, x) for x, _ in lessons])
        return torch.allclose(self.outputs(learner)[0], own, atol=1e-4)

    def loss(self, learner: streamcl.Learner, lessons: list) -> float:
        return -sum(math.log(learner.predict_proba_one(x)[y]) for x, y in lessons)

    def exports_alike(
        self, learner: streamcl.Learner, model: Any, out: Path, lessons: list
    ) -> bool:
        rows = normalize(load_file(out / "head.safetensors")["weight"])
        scale = json.loads((out / "streamcl.json").read_text())["logit_scale"]
        own = normalize(torch.stack([self.own_features(model, x) for x, _ in lessons]))
        ours = [list(learner.predict_proba_one(x).values()) for x, _ in lessons]
        return np.allclose((scale * own @ rows.T).softmax(1), ours, atol=1e-3)


class Writer(Classifier):
    def options(self, long: bool) -> dict[str, Any]:
        settings = _SETTINGS | {"answer_tokens": ANSWER_TOKENS}
        return {"target": "text", "max_tokens": 96, "settings": settings}

    def lessons(self, long: bool) -> list[tuple[Any, str]]:
        lessons = super().lessons(long)
        if self.kind == "Vision-language":
            image = self.rng.integers(0, 256, (16, 16, 3), np.uint8)
            lessons[0] = streamcl.Prompt(lessons[0][0], [image]), lessons[0][1]
        elif self.kind != "Encoder-decoder":
            turns = (
                ("system", "s"),
                ("user", "u"),
                ("assistant", "v"),
                ("user", "w" * 50 * long + "w"),
            )
            lessons[1] = [{"role": role, "content": text} for role, text in turns], lessons[1][1]
        return lessons

    def own_inputs(self, x: Any, folder: Path) -> dict[str, Tensor]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        if self.kind == "Encoder-decoder":
            return dict(tokenizer(x, return_tensors="pt"))
        prompt = streamcl.Prompt.of(x)
        turns = [{"role": role, "content": text} for role, text in prompt.turns]
        turns[0]["content"] = "<image>" * len(prompt.images) + turns[0]["content"]
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        if not prompt.images:
            return dict(tokenizer(text, return_tensors="pt", add_special_tokens=False))
        processor = transformers.AutoProcessor.from_pretrained(self.folder)
        return dict(
            processor([*prompt.images], text, do_image_splitting=False, return_tensors="pt")
        )

    def own_loss(self, model: Any, x: Any, y: str) -> tuple[float, int]:
        """The mean, and the number of tokens."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        inputs = self.own_inputs(x, self.folder)
        if self.kind == "Encoder-decoder":
            labels = tokenizer(text_target=y, return_tensors="pt").input_ids
            return float(model(**inputs, labels=labels).loss), labels.numel()
        answer = tokenizer(y + "</s>", return_tensors="pt", add_special_tokens=False).input_ids
        labels = torch.cat([torch.full_like(inputs["input_ids"], -100), answer], 1)
        ids = torch.cat([inputs["input_ids"], answer], 1)
        inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return float(model(**inputs, labels=labels).loss), answer.numel()

    def own_answers(self, model: Any, folder: Path, lessons: list, **options: Any) -> list[str]:
        answers, tokenizer = [], transformers.AutoTokenizer.from_pretrained(folder)
        for x, _ in lessons:
            inputs = self.own_inputs(x, folder)
            given = 0 if self.kind == "Encoder-decoder" else inputs["input_ids"].shape[1]
            ids = model.generate(**inputs, **options)[0, given:]
            answers.append(tokenizer.decode(ids, skip_special_tokens=True).strip())
        return answers

    def is_as_own(self, learner: streamcl.Learner, model: Any, lessons: list) -> bool:
        losses, counts = zip(*(self.own_loss(model, x, y) for x, y in lessons), strict=True)
        same = math.isclose(
            self.loss(learner, lessons), np.average(losses, None, counts), abs_tol=1e-3
        )
        limit = {"max_new_tokens": ANSWER_TOKENS, "forced_eos_token_id": None}
        own = self.own_answers(model, self.folder, lessons, **limit)
        return same and learner.predict_many([x for x, _ in lessons]) == own

    def loss(self, learner: streamcl.Learner, lessons: list) -> float:
        logits, fields = self.outputs(learner)
        return float(cross_entropy(logits.detach(), fields[NEXT]))

    def exports_alike(
        self, learner: streamcl.Learner, model: Any, out: Path, lessons: list
    ) -> bool:
        model.generation_config = transformers.GenerationConfig.from_pretrained(out)
        losses, counts = zip(*(self.own_loss(model, x, y) for x, y in lessons), strict=True)
        same = math.isclose(
            self.loss(learner, lessons), np.average(losses, None, counts), abs_tol=1e-3
        )
        return same and learner.predict_many([x for x, _ in lessons]) == self.own_answers(
            model, out, lessons
        )


def taught(subject: Classifier, long: bool, rate: str, lessons: list) -> streamcl.Learner:
    learner = streamcl.create(
        "seq-lora",
        backbone=f"hf:{subject.folder}",
        budget=streamcl.Budget(updates_per_sample=rate),
        seed=1,
        device="cpu",
        **subject.options(long),
    )
    learner.learn_many(*zip(*lessons, strict=True))
    return learner


def ran_over_billed(learner: streamcl.Learner, lessons: list) -> float:
    """Some lengths are priced at first use, which a counter does not see."""
    before = learner.usage.flops_by_item
    with FlopCounterMode(None, 0, False, FORMULAS) as counter:
        learner.learn_many(*zip(*lessons * 2, strict=True))
    billed = sum(
        learner.usage.flops_by_item[item] - before[item] for item in ("forward", "backward")
    )
    return counter.get_total_flops() / billed


def conformance(family: str, home: Path, kind: str = "", **changes: Any) -> dict[str, Any]:
    save_family(family, home / "model", kind := kind or KINDS[family], **changes)
    subject = (Classifier if kind in ("Text encoder", "Vision") else Writer)(home / "model", kind)
    short, long = subject.lessons(False), subject.lessons(True)
    untouched = taught(subject, True, "1/1000", long)
    with torch.no_grad():
        is_as_own = subject.is_as_own(untouched, subject.load(subject.folder), long)
    longer, learner = taught(subject, True, "1", long), taught(subject, False, "1", short)
    ratios = [ran_over_billed(longer, long), ran_over_billed(learner, short)]

    before = subject.loss(learner, short)
    learner.save(home / "saved")
    resumed = streamcl.load(home / "saved", device="cpu")
    for name, one in (("a", learner), ("b", resumed)):
        one.learn_many(*zip(*short * 3, strict=True))
        one.save(home / name)
    for form in ("peft", "merged"):
        learner.export(home / form, format=form)
    factors = load_file(home / "peft/adapter_model.safetensors")
    moved = all(factor.any() for factor in factors.values())
    models = {
        "peft": peft.PeftModel.from_pretrained(
            subject.load(subject.folder), home / "peft"
        ).get_base_model(),
        "merged": subject.load(home / "merged"),
    }
    with torch.no_grad():
        return {
            "kind": kind,
            "adapted": ", ".join(sorted({name.split(".")[-3] for name in factors})),
            "as_own": is_as_own,
            "learns": moved and subject.loss(learner, short) < before,
            "ran_over_billed": sorted(ratios),
            "resumes": (home / "a").read_bytes() == (home / "b").read_bytes(),
            "exports": all(
                subject.exports_alike(learner, models[f], home / f, short) for f in models
            ),
        }
