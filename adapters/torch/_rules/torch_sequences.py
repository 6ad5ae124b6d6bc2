"""Neighbours in an `nn.Sequential` that one op can stand in for.

They are found again on each call, so the container may be sliced or edited.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightop.torch import functional
from lightop.torch._backend.layer_bases import RMSNormBase

from .common.parts import DROPOUT, GROUP_NORM, LAYER_NORM, RMS_NORM, drop_rate, has_kernels, is_plain, linear_and_gelu
from .common.rule import rule
from .torch_batch_norms import ACTIVATION, BATCH_NORM, batch_norm

Fusion = Callable[[Any, Any, Tensor], Tensor]


def _group_norm_and_silu(norm: Any, silu: Any, x: Tensor) -> Tensor:
    return functional.gn_silu(x, norm.num_groups, norm.weight, norm.bias, eps=norm.eps)


def _celu_and_group_norm(celu: Any, norm: Any, x: Tensor) -> Tensor:
    return functional.celu_gn(x, norm.num_groups, norm.weight, norm.bias, eps=norm.eps, alpha=celu.alpha)


def _dropout_and_layer_norm(dropout: Any, norm: Any, x: Tensor) -> Tensor:
    return functional.ln_dropout(x, norm.weight, norm.bias, p=drop_rate(dropout), eps=norm.eps)


def _dropout_and_rms_norm(dropout: Any, norm: Any, x: Tensor) -> Tensor:
    return functional.rn_dropout(x, norm.weight, p=drop_rate(dropout), eps=RMSNormBase.eps_for(norm, x))


_FUSIONS: dict[tuple[type, type], Fusion] = {
    pair: fusion
    for firsts, seconds, fusion in (
        (BATCH_NORM, ACTIVATION, batch_norm),
        (GROUP_NORM, (torch.nn.SiLU,), _group_norm_and_silu),
        ((torch.nn.CELU,), GROUP_NORM, _celu_and_group_norm),
        ((torch.nn.Linear,), (torch.nn.GELU,), linear_and_gelu),
        (DROPOUT, LAYER_NORM, _dropout_and_layer_norm),
        (DROPOUT, RMS_NORM, _dropout_and_rms_norm),
    )
    for pair in itertools.product(firsts, seconds)
}


def _fusion_of(first: Any, second: Any) -> Fusion | None:
    fusion = _FUSIONS.get((type(first), type(second)))
    # A first layer that works in place changes a tensor that the caller may still hold.
    if fusion is None or not is_plain(first) or not is_plain(second) or first.__dict__.get("inplace"):
        return None
    return None if type(first) in DROPOUT and len(second.normalized_shape) != 1 else fusion


@rule("pairs of its layers", digests="157c6fe2")
class Sequential(torch.nn.Sequential):
    def objection(self) -> str | None:
        return None if any(_fusion_of(*pair) for pair in itertools.pairwise(self._modules.values())) else ""

    def forward(self, input: Any) -> Any:
        layers = list(self._modules.values())[::-1]
        while layers:
            layer = layers.pop()
            fusion = _fusion_of(layer, layers[-1]) if layers else None
            input = fusion(layer, layers.pop(), input) if fusion is not None and has_kernels(input) else layer(input)
        return input
