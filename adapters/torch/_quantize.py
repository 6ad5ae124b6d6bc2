"""Quantises a PyTorch model, or opens a quantised checkpoint."""

import os
from typing import Any, TypeVar

from lightop._fuse.models import Exclusions
from lightop._quantize import models

from .quantized.converter import CONVERTER

Model = TypeVar("Model")


def quantize(
    model: Model, scheme: str, *, group_size: int | None = 128, exclude: Exclusions = (), verbose: bool = True
) -> Model:
    """Rounds linear layers and experts to "w8a8", "w4a16", "w4a8" or "fp8", in place, and returns the model.

    Embeddings, the output head and routers stay in float, and so does what `exclude` names, as for `optimize`.
    `group_size` is for 4 bits. `verbose` shows progress, and what was left.
    """
    models.quantize(CONVERTER, model, scheme, group_size, exclude, verbose)
    CONVERTER.mark_for_saving(model)
    return model


def load_quantized(name_or_path: str | os.PathLike[str], **from_pretrained_options: Any) -> Any:
    """Opens a GPTQ, AWQ, compressed-tensors or FP8 checkpoint as a transformers model with lightop's layers.

    The options are those of `from_pretrained`. Each layer goes from the files to its device, and is packed there.
    """
    from .quantized import releases  # which imports transformers

    if not releases.has_checkpoints():
        releases.refuse()
    from .quantized.quantizer import load

    return load(os.fspath(name_or_path), from_pretrained_options)
