"""Turns one float layer into a quantised one. An adapter extends it to the layers of its framework's libraries."""

from typing import Any

from lightop._core.abi import dtype_name
from lightop._core.declaration import FLOATS
from lightop._fuse.kit import Kit
from lightop._fuse.layers import original_class
from lightop._ops.quant_gemm.expert_weights import ExpertWeights, rounded_experts
from lightop._ops.quant_gemm.schemes import Scheme

from .roles import matrices

Place = tuple[Any, str]  # a parent, and its name for the layer


class Converter:
    def __init__(self, kit: Kit) -> None:
        self.kit = kit

    def is_convertible(self, layer: Any) -> bool:
        return isinstance(layer, self.kit.backend.layer_bases.Linear)

    def objection_to(self, layer: Any, parents: list[Any]) -> str | None:
        """Of a layer that has a matrix."""
        if not self.is_convertible(layer):
            return "not a linear layer, or experts of a known form"
        if self.has_own_code(layer):
            return "has code of its own"
        if any(dtype_name(each.dtype) not in FLOATS or 0 in each.shape for each in matrices(layer)):
            return "empty, or not float32, float16 or bfloat16"
        return None

    def has_own_code(self, layer: Any) -> bool:
        is_stock = original_class(layer).forward is self.kit.backend.layer_bases.Linear.forward  # type: ignore[attr-defined]
        return not is_stock or "forward" in vars(layer) or not self.has_only_weight_and_bias(layer)

    def has_only_weight_and_bias(self, layer: Any) -> bool:
        """Pruning and weight norms compute the weight from other parameters."""
        return set(self.kit.parameter_names(layer)) - {"bias"} == {"weight"}

    def converted(self, layer: Any, scheme: Scheme, group_size: int | None) -> Any:
        weight = self.linear_weight(layer)
        packed = rounded_experts("quantize", weight, scheme.bits, group_size, scheme.fp8)
        return self.linear(layer, packed, layer.bias, scheme.activation_bits)

    def linear_weight(self, layer: Any) -> Any:
        """[out, in]."""
        return self.kit.backend.layer_bases.linear_weight(layer)

    def linear(self, stock: Any, weight: ExpertWeights, bias: Any, activation_bits: int) -> Any:
        layer = self.kit.backend.CLASSES["QuantizedLinear"](weight, bias, activation_bits)
        layer._stand_for(stock.weight.dtype)
        return layer

    def replace(self, places: list[Place], new: Any) -> None:
        """The new layer takes over the old one's hooks, whose handles still remove them."""
        old = self.layer_at(places[0])
        for name, value in vars(old).items():
            if "hook" in name and ("forward" in name or "backward" in name):
                vars(new)[name] = value
        new.train() if old.training else new.eval()
        for parent, key in places:
            getattr(parent, self.kit.CHILDREN)[key] = new

    def layer_at(self, place: Place) -> Any:
        return getattr(place[0], self.kit.CHILDREN)[place[1]]

    def places(self, model: Any) -> dict[int, list[Place]]:
        """By each layer's id."""
        found: dict[int, list[Place]] = {}
        for _, parent in self.kit.named_layers(model):
            for key, child in getattr(parent, self.kit.CHILDREN).items():
                found.setdefault(id(child), []).append((parent, key))
        return found
