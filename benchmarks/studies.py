"""The accuracy studies. Each maps a row's name to options of `streamcl run`, and its seeds."""

from dataclasses import dataclass, replace

from benchmarks.harness import TEST_SEEDS

TINY = "--budget cifar10-tiny --eval-every 2500"
#: The default's optimizer and batch, which serve the baselines better than their own.
TUNED = "--set batch_size=auto --set muon_rate=0.03 --set learning_rate=0.003"
AVERAGED = f"{TUNED} --set weight_average=0.995 --set average_span=0.2"
UNWATCHED = "--set watching=0 --set drift=false"
#: As the baselines are.
PLAIN_DEFAULT = f"--set storage=raw {UNWATCHED}"
#: One pass. Texts are cut short, so that a run takes minutes on a CPU.
TEXT = (
    "--backbone hf:google-t5/t5-small --stream tasks --max-tokens 32 --eval-every 6000 "
    "--updates-per-sample 1/8 --set batch_size=8 --set learning_rate=0.001"
)
BASELINES = (
    "al-sar",
    "sar",
    "al",
    "balanced-er",
    "er",
    "er-ace",
    "der++",
    "icarl",
    "finetune",
)
METHODS = {
    "default": PLAIN_DEFAULT,
    **{method: f"--method {method} {AVERAGED}" for method in BASELINES},
    "mir": f"--method mir {AVERAGED} --set candidates=24",
    "gdumb": f"--method gdumb {TUNED}",
}


@dataclass(frozen=True)
class Case:
    options: str
    seeds: tuple[int, ...] = TEST_SEEDS[:1]
    #: None for the bundled images.
    data: str | None = "cifar10"


def _on(data: str | None, cases: dict[str, Case]) -> dict[str, Case]:
    return {name: replace(case, data=data) for name, case in cases.items()}


def headline() -> dict[str, Case]:
    """The default, from 41.4M to 1G FLOPs a sample."""
    larger = f"{TINY} --flops-per-sample 200M"
    return {
        "41.4M a sample": Case(TINY, TEST_SEEDS),
        "200M a sample": Case(larger, TEST_SEEDS),
        "1G a sample": Case(f"{TINY} --flops-per-sample 1G"),
        "41.4M a sample, raw": Case(f"{TINY} {PLAIN_DEFAULT}", TEST_SEEDS),
        "200M a sample, raw": Case(f"{larger} {PLAIN_DEFAULT}", TEST_SEEDS),
    }


def methods() -> dict[str, Case]:
    """Every from-scratch method on the default's network."""
    cases = {
        f"{method}, {stream}": Case(f"{TINY} {options} {order}")
        for stream, order in (("gaussian", ""), ("disjoint", "--stream disjoint"))
        for method, options in METHODS.items()
    }
    return cases | {"icarl, tasks": Case(f"{TINY} {METHODS['icarl']} --stream tasks")}


def scaling() -> dict[str, Case]:
    """The same at a tenth of the FLOPs, for the picture."""
    return {
        method: Case(f"{TINY} {options} --flops-per-sample 4M")
        for method, options in METHODS.items()
    }


def ablation() -> dict[str, Case]:
    """aL-SAR's parts on ResNet-32, paired by seed."""
    base = "--backbone resnet32 --budget cifar10-small --eval-every 2500"
    names = ("balanced-er", "al", "sar", "al-sar")
    return {method: Case(f"{base} --method {method}", TEST_SEEDS) for method in names}


def paper() -> dict[str, Case]:
    """al-sar at its paper's budget: about 50,000 updates a run."""
    base = "--method al-sar --backbone resnet32 --budget cifar10-paper"
    theirs = (
        "--set learning_rate=3e-4 --set weight_average=0 --set augment=randaugment "
        "--set frequency=divided --set temperature=0.125"
    )
    return {
        "the paper's settings": Case(f"{base} --eval-every 2500 {theirs}"),
        "our defaults": Case(f"{base} --eval-every 1000"),
    }


def other_data() -> dict[str, Case]:
    """The same rule on other data sets, and where the rarest class keeps 1% of its samples."""
    streams = {
        "Fashion-MNIST": (None, ""),
        "cifar100-small": ("cifar100-small", ""),
        "CIFAR-10 with a long tail": ("cifar10", "--imbalance 100"),
    }
    return {
        f"{name}, {method}": Case(
            f"--budget cifar10-tiny {more} {METHODS[method]}", TEST_SEEDS, data
        )
        for name, (data, more) in streams.items()
        for method in ("balanced-er", "default")
    }


def pretrained() -> dict[str, Case]:
    """Closed-form heads on frozen backbones."""
    base = "--memory 256MiB --flops-per-sample 4G --eval-every 8000 --image-size 64"
    base += " --backbone timm:resnet18.a1_in1k --method"
    names = ("slda", "ncm", "ridge")
    return _on("cifar100-small", {f"{m}, resnet18": Case(f"{base} {m}") for m in names})


def adapters() -> dict[str, Case]:
    """The whole design on cifar100-small, beside one LoRA with its replay, and frozen features."""
    base = (
        "--backbone hf:facebook/dinov2-small --image-size 112 --stream gaussian "
        "--flops-per-sample 20G --memory 256MiB --eval-every 2500"
    )
    one = "--method seq-lora --set replay=sar --set weight_average=0.98"
    return _on(
        "cifar100-small",
        {
            "tree-sar": Case(f"{base} --method tree-sar"),
            "tree-sar, 12G": Case(
                f"{base} --method tree-sar --flops-per-sample 12G --eval-every 8000"
            ),
            "one LoRA": Case(f"{base} {one}"),
            "slda": Case(f"{base} --method slda"),
            "kernel": Case(f"{base} --method kernel"),
        },
    )


def text() -> dict[str, Case]:
    """text4's tasks one after another, with no replay."""
    base = f"{TEXT} --task-order dbpedia,amazon,yelp,agnews --method"
    names = ("seq-lora", "inc-lora", "o-lora", "lb-cl", "tree-lora")
    heads = {f"{m}, trained head": f"{m} --set readout=head" for m in ("seq-lora", "lb-cl")}
    cases = {method: method for method in names} | heads
    return _on("text4", {name: Case(f"{base} {method}") for name, method in cases.items()})


_ALL = headline, methods, scaling, ablation, paper, other_data, pretrained, adapters, text
STUDIES = {study.__name__.replace("_", "-"): study for study in _ALL}
