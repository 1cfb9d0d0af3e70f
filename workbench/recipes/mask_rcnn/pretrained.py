"""ImageNet's weights for the ResNet-18 backbone."""

import re
from pathlib import Path

import mlx.core as mx
from huggingface_hub import hf_hub_download

import workbench as wb
from workbench.recipes.mask_rcnn.backbone import Backbone

REPOSITORY = "timm/resnet18.a1_in1k"

# From the names that timm and torchvision use to the backbone's, applied in order.
_RENAMES = [
    (r"^conv1", "stem.conv"),
    (r"^bn1", "stem.norm"),
    (r"^layer(\d)", lambda match: f"stages.{int(match[1]) - 1}.layers"),
    (r"conv1", "first.conv"),
    (r"bn1", "first.norm"),
    (r"conv2", "second.conv"),
    (r"bn2", "second.norm"),
    (r"downsample\.0", "shortcut.conv"),
    (r"downsample\.1", "shortcut.norm"),
]


def download() -> Path:
    """The weights' file, fetched from the Hugging Face hub on first use."""
    try:
        return Path(hf_hub_download(REPOSITORY, "model.safetensors"))
    except OSError as error:
        raise wb.DataError(
            f"The weights of {REPOSITORY} are not on this machine, and fetching them failed "
            f"({type(error).__name__}). Connect once, or download model.safetensors from "
            f"https://huggingface.co/{REPOSITORY} and pass it to make_trainer as weights=."
        ) from error


def load_resnet18(backbone: Backbone, path: str | Path) -> None:
    """Fill the backbone from a safetensors file with timm's or torchvision's names."""
    try:
        stored = mx.load(str(Path(path).expanduser()), format="safetensors")
        weights = [
            (_renamed(name), value.transpose(0, 2, 3, 1) if value.ndim == 4 else value)
            for name, value in stored.items()  # type: ignore[union-attr]
            if not name.startswith("fc.") and not name.endswith("num_batches_tracked")
        ]
        backbone.load_weights([(name, value.astype(mx.float32)) for name, value in weights])
        mx.eval(backbone.parameters())
    except (RuntimeError, ValueError) as error:
        raise wb.DataError(
            f"{path} does not hold the weights of this backbone ({str(error).splitlines()[0]}). "
            f"Give the model.safetensors of {REPOSITORY}, with the LARGE configuration's backbone."
        ) from error


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
    return name
