"""Runs linear layers that get the same input, as q, k and v do, in one launch on a joined copy of their weights.

The copy belongs to a twin, and goes with it at the end of the call.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightop._core.quantized_rows import QuantizedRows, takes_quantized_rows
from lightop._ops.mlp.linears import if_faster
from lightop._ops.quant_gemm.form import Form
from lightop._ops.quant_gemm.linear import multiply
from lightop._ops.quant_gemm.packed_format import SLAB_CHANNELS
from lightop.torch.nn import QuantizedLinear

# Beside reading more than this, a launch costs too little to repay the copy.
_MOST_GROUP_BYTES = 128 << 20


@contextlib.contextmanager
def finding_groups(twin: Any, groups: list[list[str]]) -> Iterator[None]:
    """Adds the names of the layers that can be joined, by what they are given meanwhile."""
    calls: list[tuple[str, Any, Tensor]] = []  # it keeps each input, so that no two have one id

    def note(name: str, form: Any, layer: Any, inputs: tuple[Any, ...]) -> None:
        calls.extend((name, form, x) for x in inputs[:1])

    with contextlib.ExitStack() as hooks:
        for name, layer in twin.named_modules():
            if form := _form_of(layer):
                hooks.enter_context(layer.register_forward_pre_hook(functools.partial(note, name, form)))
        yield
    counts, found = collections.Counter(name for name, _, _ in calls), collections.defaultdict(list)
    for name, form, x in calls:
        if counts[name] == 1:
            found[id(x), form].append(name)
    groups += [names for names in found.values() if len(names) > 1]


def join(twin: Any, groups: list[list[str]], budget: int) -> None:
    """The smallest groups first, while their copies fit in that many bytes."""
    for layers in sorted(([twin.get_submodule(name) for name in names] for names in groups), key=_bytes_of):
        size = _bytes_of(layers)
        if size > min(budget, _MOST_GROUP_BYTES):
            return
        budget -= size
        group = _Group(_joined_product(layers), [layer.out_features for layer in layers])
        for place, layer in enumerate(layers):
            layer.__class__ = _FloatPart if type(layer) is nn.Linear else _QuantizedPart
            layer._part = functools.partial(group.part, place)


class _FloatPart(nn.Linear):
    """A class of its own, since fused code is wary of a layer whose forward has been replaced."""

    _part: Callable[[Any], Any]

    def forward(self, input: Tensor) -> Any:
        return self._part(input)


class _QuantizedPart(QuantizedLinear):
    _part: Callable[[Any], Any]

    @takes_quantized_rows
    def forward(self, x: Any) -> Any:
        return self._part(x)


class _Group:
    """Its parts are right for any calls. Those that differ from the ones observed only cost more."""

    def __init__(self, product: Callable[[Tensor], Tensor], widths: list[int]) -> None:
        self._product, self._widths = product, widths
        self._waiting: dict[int, tuple[Tensor, int, Tensor]] = {}

    def part(self, place: int, x: Any) -> Tensor:
        source, version, _ = self._waiting.get(place, (None, None, None))
        now = 0 if isinstance(x, QuantizedRows) else x._version
        if source is not x or version != now:
            parts = self._product(x).split(self._widths, -1)
            self._waiting = {at: (x, now, part) for at, part in enumerate(parts)}
        return self._waiting.pop(place)[2]


def _form_of(layer: Any) -> tuple[Any, ...] | None:
    """Layers of one form can be joined. Whole slabs also keep each part of a result aligned."""
    if type(layer) not in (nn.Linear, QuantizedLinear) or layer.out_features % SLAB_CHANNELS:
        return None
    if type(layer) is nn.Linear:
        return layer.bias is None, layer.weight.dtype
    form = Form(*layer._numbers)._replace(out_features=0)
    return (layer.bias is None, form, layer.activation_bits) if layer.order is None else None


def _bytes_of(layers: list[Any]) -> int:
    tensors = [each for layer in layers for each in (*layer._parameters.values(), *layer._buffers.values())]
    return sum(each.nbytes for each in tensors if each is not None)


def _joined_product(layers: list[Any]) -> Callable[[Tensor], Tensor]:
    def joined(name: str, axis: int) -> Tensor:
        return torch.cat([getattr(layer, name) for layer in layers], axis)

    first = layers[0]
    bias = None if first.bias is None else joined("bias", 0)
    if type(first) is nn.Linear:
        weight = joined("weight", 0)
        return lambda x: (if_faster(x.dtype, x, (weight, bias), [False]) or [nn.functional.linear(x, weight, bias)])[0]
    form = Form(*first._numbers)._replace(out_features=sum(layer.out_features for layer in layers))
    packed = joined("codes", 1), joined("scales", 1), None
    return functools.partial(multiply, packed=packed, bias=bias, form=form, activation_bits=first.activation_bits)
