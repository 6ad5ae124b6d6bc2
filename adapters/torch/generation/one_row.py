"""Float32 linear layers for one row on the CPU, as a batch of products with blocks of the weight's rows.

On AMD processors PyTorch multiplies a matrix by one row on a single thread, which cannot read memory at its full speed.
It does share a batch among the threads.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

_MOST_BLOCKS = 64
_FEWEST_WEIGHTS = 1 << 18  # below that the further calls cost more than they gain


def spread_over_threads(twin: Any) -> None:
    for layer in twin.modules() if torch.get_num_threads() > 1 else ():
        if type(layer) is not nn.Linear or (blocks := math.gcd(layer.out_features, _MOST_BLOCKS)) == 1:
            continue
        weight = layer.weight
        if weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _FEWEST_WEIGHTS:
            vars(layer)["forward"] = functools.partial(
                _linear, weight, weight.unflatten(0, (blocks, -1)).mT, layer.bias
            )


def _linear(weight: Tensor, blocks: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if x.shape[:-1].numel() != 1:
        return nn.functional.linear(x, weight, bias)
    y = torch.bmm(x.reshape(1, 1, -1).expand(len(blocks), 1, -1), blocks).view(*x.shape[:-1], -1)
    return y if bias is None else y + bias
