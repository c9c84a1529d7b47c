"""What streamcl is timed against: plain eager fp32 PyTorch, and Avalanche's online replay."""

import random
import warnings
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.turns import Work
from benchmarks.workloads import Bench
from streamcl.engine.model import muon
from streamcl.networks import layers
from streamcl.networks.builtin import compact, resnet32

STOCK_LAYERS = {
    layers.Gelu: nn.GELU,
    layers.MeanPool: lambda: nn.AdaptiveAvgPool2d(1),
    layers.HalvingMaxPool: lambda: nn.MaxPool2d(2),
}


def step(bench: Bench, backbone: str, rows: int) -> Work:
    """Adam on one ready-made batch, so it pays for no memory, drawing or augmentation."""
    model = _stock_model(backbone, bench.device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-4)
    images, labels = bench.train()
    x = _as_input(torch.from_numpy(images[:rows].copy()), bench.device)
    y = torch.tensor(labels[:rows], device=bench.device)
    flops = _flops(model, rows, training=True)
    while True:
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
        yield flops


def replay(bench: Bench, rows: int, slots: int, updates_per_sample: float, per_unit: int) -> Work:
    """The default's updates as one would first write them, less its weighting of draws and loss."""
    from torchvision.transforms import v2

    model = _stock_model("compact:16", bench.device)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.995), use_buffers=True)
    matrices = [weight for weight in model.parameters() if weight.ndim == 4]
    means = [torch.zeros_like(weight) for weight in matrices]
    adam = torch.optim.Adam([weight for weight in model.parameters() if weight.ndim < 4], 0.003)
    augment = v2.Compose([v2.RandomCrop(32, padding=2), v2.RandomHorizontalFlip()])
    memory: list[tuple[Tensor, int]] = []
    flops, credit, spent = _flops(model, rows, training=True), 0.0, 0
    for number, (image, label) in enumerate(bench.arrivals(), start=1):
        memory.append((torch.from_numpy(image.copy()).permute(2, 0, 1), label))
        if len(memory) > slots:
            memory[random.randrange(slots)] = memory.pop()
        credit += updates_per_sample
        if credit >= 1:
            credit, spent = credit - 1, spent + flops
            images, labels = zip(*random.choices(memory, k=rows), strict=True)
            x = torch.stack([augment(image) for image in images]).to(bench.device) / 255
            model.zero_grad()
            y = torch.tensor(labels, device=bench.device)
            cross_entropy(model(x), y, label_smoothing=0.1).backward()
            adam.step()
            for weight, mean in zip(matrices, means, strict=True):
                _muon_step(weight, mean, rate=0.03)
            average.update_parameters(model)
        if number % per_unit == 0:
            yield spent
            spent = 0


def bare_stream(bench: Bench, rows: int, updates_per_sample: float, per_unit: int) -> Work:
    """As many of `step`'s updates as `per_unit` samples pay for."""
    steps = step(bench, "compact:16", rows)
    for unit in count():
        before, after = (int(n * per_unit * updates_per_sample) for n in (unit, unit + 1))
        yield sum(next(steps) for _ in range(before, after))


@torch.no_grad()
def evaluation(bench: Bench, backbone: str, images_per_unit: int) -> Work:
    """On test images that are already decoded, in batches of 256."""
    model = _stock_model(backbone, bench.device)
    flops = _flops(model, images_per_unit, training=False)
    images = torch.from_numpy(np.array(bench.train()[0][:images_per_unit]))
    model.eval()
    while True:
        torch.cat([model(_as_input(x, bench.device)).argmax(1) for x in images.split(256)]).cpu()
        yield flops


def avalanche(bench: Bench, rows: int) -> Work:
    """Half of each batch is new and half replayed, with no augmentation, logging or metrics."""
    from avalanche.benchmarks import benchmark_from_datasets, with_task_labels
    from avalanche.benchmarks.scenarios.online import split_online_stream
    from avalanche.benchmarks.utils import _make_taskaware_tensor_classification_dataset
    from avalanche.training import Naive
    from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
    from avalanche.training.storage_policy import ClassBalancedBuffer

    images, labels = (torch.tensor(array[:20_000]) for array in bench.train())
    dataset = _make_taskaware_tensor_classification_dataset(images, labels, transform=_scaled)
    stream = with_task_labels(benchmark_from_datasets(train=[dataset])).train_stream
    model = _stock_model("resnet32", bench.device)
    criterion, sizes = nn.CrossEntropyLoss(), []
    criterion.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    strategy = Naive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), 3e-4),
        criterion=criterion,
        train_mb_size=rows // 2,
        device=bench.device,
        plugins=[ReplayPlugin(2000, storage_policy=ClassBalancedBuffer(2000))],
        evaluator=EvaluationPlugin(loggers=[]),
    )
    flops = _flops(model, rows, training=True)
    for experience in split_online_stream(stream, rows // 2, shuffle=False):
        with warnings.catch_warnings(record=True):  # It forces one out on every update.
            strategy.train(experience)
        assert sizes == [rows] or strategy.clock.train_iterations == 1, sizes
        sizes.clear()
        yield flops


def _scaled(image: Tensor) -> Tensor:
    return image.permute(2, 0, 1) / 255


def _as_input(images: Tensor, device: str) -> Tensor:
    return images.to(device).permute(0, 3, 1, 2).contiguous() / 255


def _stock_model(backbone: str, device: str) -> nn.Module:
    body, width = (resnet32(), 64) if backbone == "resnet32" else (compact(16, (32, 32)), 128)
    for parent in list(body.modules()):
        for name, child in list(parent.named_children()):
            if type(child) in STOCK_LAYERS:
                setattr(parent, name, STOCK_LAYERS[type(child)]())
    return nn.Sequential(body, nn.Linear(width, 10)).to(device)


def _flops(model: nn.Module, rows: int, training: bool) -> int:
    with FlopCounterMode(display=False) as counter:
        logits = model(next(model.parameters()).new_zeros(2, 3, 32, 32))
        if training:
            logits.sum().backward()
    return counter.get_total_flops() * rows // 2


@torch.no_grad()
def _muon_step(weight: Tensor, mean: Tensor, rate: float) -> None:
    mean.lerp_(weight.grad, 1 - muon.MOMENTUM)
    x = weight.grad.lerp(mean, muon.MOMENTUM).flatten(1)
    tall = len(x) > x.shape[1]
    x = (x.T if tall else x) / (x.norm() + 1e-7)
    linear, cubic, quintic = muon.COEFFICIENTS
    for _ in range(muon.ITERATIONS):
        gram = x @ x.T
        x = linear * x + (cubic * gram + quintic * gram @ gram) @ x
    weight.mul_(1 - rate * 0.03).sub_((x.T if tall else x).reshape(weight.shape), alpha=rate)


def peft_step(bench: Bench) -> Work:
    """A rank-8 LoRA on DINOv2-small's queries and values, in fp32, on one ready-made batch."""
    import peft
    import transformers

    from streamcl.networks.low_rank import ATTENTION_NAMES

    base = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    layers = [name for name, _ in base.named_modules() if name.split(".")[-1] in ATTENTION_NAMES]
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=layers)).to(bench.device)
    head = torch.nn.Linear(384, 10, device=bench.device)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam([*trained, *head.parameters()])
    images = torch.randn(16, 3, 112, 112, device=bench.device)
    labels = torch.arange(16, device=bench.device) % 10
    while True:
        logits = head(model(pixel_values=images).last_hidden_state[:, 0])
        torch.nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield 0
