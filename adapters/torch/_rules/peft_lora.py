"""PEFT's LoRA layer. Merged, disabled and mixed adapters, and variants such as DoRA, run as they were written."""

from collections.abc import Iterator
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import layer as peft_layer
from torch import Tensor, nn

from lightop._ops.lora.linear import lora_linear
from lightop._ops.lora.ops import lora
from lightop.torch._backend import autocast_operand_dtype

from .common.parts import drop_rate, has_kernels, is_plain
from .common.probes import Case, call, noise
from .common.rule import rule

_PLAIN = (Tensor, nn.Parameter)


def _probe() -> Iterator[Case]:
    for has_bias, names in ((False, ["first"]), (True, ["first", "second"])):
        model = nn.ModuleDict({"layer": nn.Linear(8, 16, has_bias)})
        for name in names:
            inject_adapter_in_model(LoraConfig(r=2, lora_alpha=3, target_modules=["layer"]), model, name)
        model["layer"].set_adapter(names)  # type: ignore[operator]
        yield call(model["layer"], noise(3, 5, 8))


def _weight_of(layer: Any) -> Any:
    """That of a linear layer whose call would be just its product. None for any other layer."""
    if type(layer) is not nn.Linear or not is_plain(layer):
        return None
    weight = layer.weight
    return weight if type(weight) in _PLAIN else None


@rule(
    "LoRA",
    _probe,
    reads=[(nn.Linear, "forward"), (nn.Dropout, "forward"), (nn.Identity, "forward")],
    passes_on=True,
)
class Linear(peft_layer.Linear):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or self.disable_adapters or self.merged or not has_kernels(x):
            return super().forward(x, *args, **kwargs)
        base = self._modules["base_layer"]
        if (weight := _weight_of(base)) is not None and has_kernels(weight):
            if not (adapters := _adapters(self, x)):
                return super().forward(x)
            (a, b, scale, p), *adapters = adapters
            y = lora_linear(x, weight, a, b, base.bias, scale=scale, p=p)
        else:
            y = base(x)  # which may change the adapters
            if (adapters := _adapters(self, x)) is None:
                return peft_layer.Linear.forward(_AfterBase(self, y), x)  # type: ignore[arg-type]
        for a, b, scale, p in adapters:
            y = lora(x, a, b, y, scale=scale, p=p)
        return y


class _AfterBase:
    """The layer, for the stock code to go on from its base's result."""

    disable_adapters = merged = False

    def __init__(self, layer: Any, result: Tensor) -> None:
        self._layer, self._result = layer, result

    def base_layer(self, x: Tensor) -> Tensor:
        return self._result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def _adapters(layer: Any, x: Tensor) -> list[tuple[Tensor, Tensor, float, float]] | None:
    """The factors, scale and drop rate of each that is active. None unless all are plain."""
    parts, found = layer._modules, []
    for name in layer.active_adapters:
        if name not in parts["lora_A"]:
            continue
        down, up, dropout = parts["lora_A"][name], parts["lora_B"][name], parts["lora_dropout"][name]
        a, b, scale = _weight_of(down), _weight_of(up), layer.scaling[name]
        if name in layer.lora_variant or not has_kernels(a, b) or down.bias is not None or up.bias is not None:
            return None
        if type(dropout) not in (nn.Identity, nn.Dropout) or not is_plain(dropout) or type(scale) not in (int, float):
            return None
        # PEFT keeps such an adapter's arithmetic in float32 for its range, which a GPU's kernels would narrow.
        if x.dtype == torch.float16 != a.dtype and autocast_operand_dtype("matmul", x) is None:
            return None
        found.append((a, b, float(scale), drop_rate(dropout) if type(dropout) is nn.Dropout else 0.0))
    return found
