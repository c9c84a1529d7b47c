"""Data sets by name: downloaded once, then read as any folder is."""

import os
from pathlib import Path

from filelock import FileLock

from streamcl.core.errors import DataError, check_choice

_TORCHVISION = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "mnist": "MNIST",
    "fashionmnist": "FashionMNIST",
}
#: Where the hub keeps a Parquet copy of data sets that were uploaded in another form.
_CONVERTED = "refs/convert/parquet"


def located(path: Path) -> Path:
    kind, _, name = path.as_posix().partition(":")
    if kind == "torchvision":
        return _from_torchvision(name)
    if kind == "hf":
        return _from_hub(name)
    if not path.exists():
        hint = f". To download it, give torchvision:{path.name}"
        raise DataError(f"{path} does not exist" + hint * (_plain(path.name) in _TORCHVISION))
    return path


def _plain(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def _from_torchvision(name: str) -> Path:
    import torchvision

    if (name := _plain(name)) == "imagenet":
        raise DataError("ImageNet cannot be downloaded; give the folder with its train and val")
    check_choice("torchvision data set", name, _TORCHVISION)
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "streamcl", name)
    root.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(root / ".lock"):  # A sweep's workers all ask at once.
            getattr(torchvision.datasets, _TORCHVISION[name])(str(root), download=True)
    except (OSError, RuntimeError) as error:
        raise DataError(f"cannot download {name} into {root}: {error}") from error
    return root


def _from_hub(name: str) -> Path:
    """OWNER/NAME, and then perhaps a configuration's folder."""
    from huggingface_hub import snapshot_download

    *repository, folder = [*name.split("/", 2), "", ""][:3]
    pattern = f"{folder}/*.parquet".lstrip("/")
    for revision in (None, _CONVERTED):
        try:
            root = snapshot_download(
                "/".join(filter(None, repository)),
                repo_type="dataset",
                revision=revision,
                allow_patterns=pattern,
            )
        except Exception as error:  # Its HTTP client's errors share no base with its own.
            raise DataError(f"cannot download hf:{name}: {error}") from error
        if any(Path(root, folder).rglob("*.parquet")):
            return Path(root, folder)
    raise DataError(f"hf:{name} has no Parquet files")
