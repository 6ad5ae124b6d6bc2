"""Layers that hold quantised weights. All of their state is buffers, which casts leave as they are."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

from lightop._core.abi import dtype_name
from lightop._core.arguments import positive_integer, type_error
from lightop._core.backend import Tensor
from lightop._core.layers import Layer, PackedLinearBase, QuantizedBase, QuantizedLinearBase
from lightop._core.quantized_rows import QuantizedRows, takes_quantized_rows

from . import dense
from . import experts as ops
from .expert_weights import ExpertWeights, rounded_experts
from .experts import require_experts
from .form import Form
from .guarded_buffers import RefusedByFloatExperts
from .linear import multiply, require_one_expert
from .packed_format import FP8, INT8, PACK_VERSION
from .schemes import scheme_named
from .stored_form import header, require_form, require_version, stored_shapes

__all__ = ["FusedExperts", "MoEGemm", "QuantizedLinear", "W8A8Linear"]


class _Stored(QuantizedBase):
    """Its first buffer, `format`, is a header that a state must match to be loaded."""

    _FORM: ClassVar[Any]
    _VERSION: ClassVar[int]
    _numbers: tuple[int, ...]  # a plain tuple, so that pickles name no private class

    def _hold(self, form: tuple[int, ...], **buffers: Any) -> None:
        self._numbers = tuple(form)
        self.register_buffer("format", self._backend.tensors.from_numpy(header(form), buffers["weight"]))
        for name, buffer in buffers.items():
            self.register_buffer(self._CODES if name == "weight" else name, buffer)

    def _loaded(self, name: str, loaded: Any, has_header: bool) -> Any:
        """Checks a state's value for a buffer, and returns it in that buffer's shape."""
        layer, buffer = type(self).__name__, self._buffers[name]
        key = "weight" if name == self._CODES else name
        if (given := dtype_name(loaded.dtype)) != (own := dtype_name(buffer.dtype)):
            raise TypeError(f"lightop.{layer}: the state's {key} must be {own}, got {given}")
        if name == "format":
            require_form(layer, self._FORM(*self._numbers), loaded)
        shape, given_shape = list(buffer.shape), list(loaded.shape)
        if given_shape == shape:
            return loaded
        if key != "weight" or not has_header or given_shape not in stored_shapes(shape):
            raise ValueError(f"lightop.{layer}: the state's {key} must have shape {shape}, got {given_shape}")
        return loaded.reshape(shape)

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version(type(self).__name__, state["_numbers"][0], self._VERSION)
        super().__setstate__(state)


class _LinearForm(NamedTuple):
    version: int
    in_features: int
    out_features: int
    has_bias: int


class W8A8Linear(_Stored, QuantizedLinearBase):
    """A linear layer with int8 weights, scaled per output channel. It quantises its input per token.

    The constructor makes one of zeros, to load a state into. `from_float` makes one from a trained layer.
    """

    _FORM, _VERSION = _LinearForm, 1
    scale: Any
    bias: Any

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features = ins = positive_integer(type(self).__name__, "in_features", in_features)
        self.out_features = outs = positive_integer(type(self).__name__, "out_features", out_features)
        zero_bias = self._backend.tensors.zeros([outs], "float32") if bias else None
        self._hold_weights(
            self._backend.tensors.zeros([outs, ins], "int8"), self._backend.tensors.zeros([outs], "float32"), zero_bias
        )

    @classmethod
    def from_float(cls, linear: Any) -> W8A8Linear:
        """On the device of `linear`, the framework's own linear layer, which stays as it is."""
        _require_float_linear(cls, linear)
        weight, scale = dense.quantize_per_token(cls._backend.layer_bases.linear_weight(linear))
        bias = None if linear.bias is None else cls._backend.cast(linear.bias.detach().clone(), cls._backend.FLOAT32)
        layer = cls(weight.shape[1], weight.shape[0], bias is not None)
        layer._hold_weights(weight, scale.flatten(), bias)
        layer._stand_for(linear.weight.dtype)
        return layer

    def _hold_weights(self, weight: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        form = _LinearForm(self._VERSION, self.in_features, self.out_features, int(bias is not None))
        self._hold(form, weight=weight, scale=scale, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        backend = self._backend
        if not backend.is_tensor(x):
            raise type_error(type(self).__name__, "x", "a tensor", x)
        if self._TAKES_NESTED and x.is_nested:
            return self._on_each_part(x)
        if x.ndim == 0 or x.shape[-1] not in (self.in_features, -1):  # -1 is Paddle's unknown extent
            raise ValueError(
                f"lightop.{type(self).__name__}: x must have shape [..., {self.in_features}], got {list(x.shape)}"
            )
        rows, scale = backend.call("quantize_per_token", x if x.ndim == 2 else backend.tensors.as_rows(x))
        dtype = backend.autocast_operand_dtype("matmul", x) or x.dtype
        y: Tensor = backend.call("linear_w8a8", rows, getattr(self, self._CODES), scale, self.scale, self.bias, dtype)[
            0
        ]
        return y if x.ndim == 2 else backend.tensors.reshaped_like(y, x)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _float_weight(self) -> Any:
        return getattr(self, self._CODES) * self.scale[:, None]


class QuantizedLinear(_Stored, PackedLinearBase):
    """A linear layer that holds a copy of packed weights of one expert, and passes a gradient to its input.

    With `activation_bits=8`, which is the default for 8-bit weights, it quantises its input per token.
    """

    _FORM, _VERSION = Form, PACK_VERSION
    scales: Any
    order: Any
    bias: Any

    def __init__(self, weight: ExpertWeights, bias: Tensor | None = None, activation_bits: int | None = None) -> None:
        super().__init__()
        name, backend = type(self).__name__, self._backend
        require_one_expert(name, weight)
        self.in_features, self.out_features = weight.in_features, weight.out_features
        self.activation_bits = _activation_bits(self, activation_bits, weight)
        if bias is not None:
            if not backend.is_tensor(bias):
                raise type_error(name, "bias", "a tensor or None", bias)
            if list(bias.shape) != [self.out_features]:
                raise ValueError(f"lightop.{name}: bias must have shape [{self.out_features}], got {list(bias.shape)}")
            bias = backend.cast(bias.detach().clone(), backend.FLOAT32)
        codes, scales, order = (None if tensor is None else tensor.clone() for tensor in weight._tensors)
        self._hold(weight._form, weight=codes, scales=scales, order=order, bias=bias)

    @classmethod
    def from_float(cls, linear: Any, scheme: str = "w4a16", *, group_size: int | None = 128) -> QuantizedLinear:
        """Rounds the weights of `linear`, the framework's own linear layer, which stays as it is."""
        _require_float_linear(cls, linear)
        caller, weight = f"{cls.__name__}.from_float", cls._backend.layer_bases.linear_weight(linear)
        bits, activation_bits, fp8 = scheme_named(caller, scheme)
        layer = cls(rounded_experts(caller, weight, bits, group_size, fp8), linear.bias, activation_bits)
        layer._stand_for(weight.dtype)
        return layer

    @property
    def packed(self) -> ExpertWeights:
        """For the functions. They share the layer's memory."""
        return _experts_of(self)

    @property
    def _row_dtype(self) -> str | None:
        return (FP8 if Form(*self._numbers).fp8 else INT8)[0] if self.activation_bits == 8 else None

    @takes_quantized_rows
    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, QuantizedRows):
            if not self._backend.is_tensor(x):
                raise type_error(type(self).__name__, "x", "a tensor", x)
            if self._TAKES_NESTED and x.is_nested:
                return self._on_each_part(x)
            x = ops.autocast_rows(x)
        packed = getattr(self, self._CODES), self.scales, self.order
        y: Tensor = multiply(x, packed, self.bias, Form(*self._numbers), self.activation_bits)
        return y

    def extra_repr(self) -> str:
        options = Form(*self._numbers).options().removeprefix("num_experts=1, ")
        return f"{options}, bias={self.bias is not None}, activation_bits={self.activation_bits}"

    def _float_weight(self) -> Any:
        from .checkpoints.unpacking import float_weight

        order = None if self.order is None else self.order[0]
        return float_weight(Form(*self._numbers), getattr(self, self._CODES)[0], self.scales[0], order)


class MoEGemm(_Stored):
    """Holds a copy of packed experts, and multiplies float rows by those that `topk_ids` names.

    With `activation_bits=8`, which is the default for 8-bit experts, it quantises the rows per token first.
    """

    _FORM, _VERSION = Form, PACK_VERSION
    weight: Any
    scales: Any
    order: Any

    def __init__(self, experts: ExpertWeights, activation_bits: int | None = None) -> None:
        super().__init__()
        require_experts(type(self).__name__, "experts", experts)
        self.activation_bits = _activation_bits(self, activation_bits, experts)
        # Copies, or loading a state would change every layer that was built from the same experts.
        weight, scales, order = (None if tensor is None else tensor.clone() for tensor in experts._tensors)
        self._hold(experts._form, weight=weight, scales=scales, order=order)

    @property
    def experts(self) -> ExpertWeights:
        """For the functions. They share the layer's memory."""
        return _experts_of(self)

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor | None = None) -> Tensor:
        experts = _experts_of(self)
        if experts.fp8:
            return ops.moe_gemm_fp8(x, experts, topk_ids, topk_weights=topk_weights)
        if self.activation_bits == 16:
            return ops.moe_gemm_w4a16(x, experts, topk_ids, topk_weights=topk_weights)
        rows, scale = dense.quantize_per_token(x)
        product = ops.moe_gemm_w8a8 if experts.bits == 8 else ops.moe_gemm_w4a8
        dtype = self._backend.autocast_operand_dtype("matmul", x) or x.dtype
        return product(rows, scale, experts, topk_ids, out_dtype=dtype, topk_weights=topk_weights)

    def extra_repr(self) -> str:
        return f"{Form(*self._numbers).options()}, activation_bits={self.activation_bits}"


class FusedExperts(RefusedByFloatExperts, Layer):
    """Holds the packed experts of `fused_experts`, as the MoEGemm layers `w1` and `w2`."""

    def __init__(self, w1: ExpertWeights, w2: ExpertWeights, activation_bits: int | None = None) -> None:
        super().__init__()
        name = type(self).__name__
        require_experts(name, "w1", w1)
        require_experts(name, "w2", w2)
        first, second = ([each.num_experts, each.out_features, each.in_features] for each in (w1, w2))
        if first != [w2.num_experts, 2 * w2.in_features, w2.out_features]:
            raise ValueError(f"lightop.{name}: w1 and w2 must pack [E, 2I, H] and [E, H, I], got {first} and {second}")
        self.activation_bits = bits = _activation_bits(self, activation_bits, w1, w2)
        self.w1, self.w2 = (self._backend.CLASSES["MoEGemm"](each, bits) for each in (w1, w2))

    def forward(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        w1, w2 = _experts_of(self.w1), _experts_of(self.w2)
        return ops.fused_experts(x, w1, w2, topk_weights, topk_ids, activation_bits=self.activation_bits)


def _require_float_linear(cls: Any, linear: object) -> None:
    if not isinstance(linear, cls._backend.layer_bases.Linear) or isinstance(linear, _Stored):
        raise type_error(f"{cls.__name__}.from_float", "linear", "a Linear layer", linear)


def _experts_of(layer: MoEGemm | QuantizedLinear) -> ExpertWeights:
    """Not a method: in a OneFlow graph the layer is a proxy, whose methods would see the eager tensors."""
    return ExpertWeights._of(Form(*layer._numbers), getattr(layer, layer._CODES), layer.scales, layer.order)


def _activation_bits(layer: object, given: int | None, *experts: ExpertWeights) -> int:
    choices = (8,) if any(each.bits == 8 for each in experts) else (8, 16)
    if given is not None and given not in choices:
        expected = "8 or 16" if 16 in choices else "8 for 8-bit weights"
        raise ValueError(f"lightop.{type(layer).__name__}: activation_bits must be {expected}, got {given!r}")
    return int(given or choices[-1])
