"""Quantises a Paddle model."""

from typing import TypeVar

from lightop._fuse.models import Exclusions
from lightop._quantize import models
from lightop._quantize.converter import Converter

from ._kit import KIT

Model = TypeVar("Model")


def quantize(
    model: Model, scheme: str, *, group_size: int | None = 128, exclude: Exclusions = (), verbose: bool = True
) -> Model:
    """Rounds the linear layers' weights to "w8a8", "w4a16", "w4a8" or "fp8", in place, and returns the model.

    Embeddings, the output head and routers stay in float, and so does what `exclude` names, as for `optimize`.
    `group_size` is for 4 bits. `verbose` shows progress, and what was left.
    """
    models.quantize(Converter(KIT), model, scheme, group_size, exclude, verbose)
    return model
