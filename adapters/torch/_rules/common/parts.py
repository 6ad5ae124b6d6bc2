"""The parts of a stock block that a fused one reads instead of calling.

A block's guard asks about them on each call, so a hook, an adapter or a parallel plan that comes later takes effect.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from lightop._fuse.kit import EXCLUDED, STOCK_CLASS
from lightop.torch import functional, nn
from lightop.torch._kit import KIT

from .support import has_kernels as has_kernels

ABSENT = (type(None),)
LINEAR = (torch.nn.Linear,)
DROPOUT = (torch.nn.Dropout,)
LAYER_NORM = (torch.nn.LayerNorm, nn.LayerNorm)
GROUP_NORM = (torch.nn.GroupNorm, nn.GroupNorm)


def is_plain(layer: Module) -> bool:
    """Whether calling it would run its class's forward and nothing else."""
    return KIT.is_plain(layer, type(layer)) and not KIT.has_global_hooks()


def is_still(part: Any, classes: tuple[type, ...]) -> bool:
    """For a part that is read after other code has run, such as an earlier part's hook."""
    return objection_to_part("", part, classes) is None and not KIT.has_global_hooks()


def objection_to_part(name: str, part: Any, classes: tuple[type, ...]) -> str | None:
    """Why it is not a plain layer of exactly one of these classes."""
    cls = type(part)
    if cls not in classes and not (hasattr(cls, STOCK_CLASS) and cls.__bases__[-1] in classes):
        return f"its {name} is a {cls.__name__}"
    if part is None or KIT.is_plain(part, cls):
        return None
    return f"its {name} is excluded" if EXCLUDED in part.__dict__ else f"its {name} has a hook or another forward"


def drop_rate(dropout: Any) -> float:
    return float(dropout.p) if dropout.training else 0.0


def add_and_normalise(norm: Any, x: Tensor, bias: Tensor | None, residual: Tensor, p: float, **options: Any) -> Any:
    """`norm(dropout(x + bias) + residual)`, for a layer norm over one axis."""
    if bias is None:
        return functional.ln_add_dropout(x, residual, norm.weight, norm.bias, p=p, eps=norm.eps, **options)
    return functional.ln_add_dropout_bias(x, residual, bias, norm.weight, norm.bias, p=p, eps=norm.eps, **options)


def add_residual(x: Tensor, bias: Tensor | None, residual: Tensor, p: float) -> Tensor:
    """`dropout(x + bias) + residual`."""
    if bias is not None:
        return functional.bias_dropout_add(x, bias, residual, p=p)
    return functional.add_dropout(x, residual, p=p) if p else x + residual
