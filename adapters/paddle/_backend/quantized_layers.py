"""The bases of the quantised layers.

A Paddle model loads a state by listing its layers' tensors and setting each, and gives the layers no other say. It
refuses a value of another dtype, but merely skips one of another shape.
"""

from collections.abc import Callable
from typing import Any

import paddle

from lightop._core.abi import dtype_name
from lightop._ops.quant_gemm.weight_description import QuantizedWeightDescription

from .calls import Tensor


class _AnyExtent(int):
    def __eq__(self, other: object) -> bool:
        return True

    __hash__ = int.__hash__


class _Receiver(paddle.Tensor):
    """Stands for a buffer in that list, and passes a value of any extents to `set_value`, which is the layer's."""

    @property
    def shape(self) -> list[int]:
        return [_AnyExtent(extent) for extent in super().shape]


class QuantizedBase(paddle.nn.Layer):
    _CODES = "weight"

    def _apply(self, convert: Callable[..., Any], device: Any, dtype: Any, *arguments: Any, **options: Any) -> None:
        super()._apply(convert, device, None, *arguments, **options)

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        keep_vars: bool = True,
    ) -> Any:
        prefix, is_for_program = structured_name_prefix, include_non_persistable_buffer
        state = super()._state_dict_impl(destination, include_sublayers, prefix, is_for_program, use_hook, keep_vars)
        if is_for_program or not paddle.in_dynamic_mode():
            return state
        if not use_hook:  # as set_state_dict asks
            state.update({prefix + name: receiver for name, receiver in self._receivers().items()})
        if (codes := state.pop(prefix + self._CODES, None)) is not None:
            state[prefix + "weight"] = self._as_saved(codes) if use_hook else codes
        return state

    def _receivers(self) -> dict[str, _Receiver]:
        received = set()

        def receiver_for(name: str, buffer: Tensor) -> _Receiver:
            def set_value(value: Any) -> None:
                buffer.set_value(self._loaded(name, value, "format" in received))
                received.add(name)

            receiver = _Receiver(buffer)
            receiver.name, receiver.set_value = buffer.name, set_value
            return receiver

        return {name: receiver_for(name, buffer) for name, buffer in self._buffers.items() if buffer is not None}

    def _as_saved(self, codes: Tensor) -> Tensor:
        return codes


class QuantizedLinearBase(QuantizedBase):
    _TAKES_NESTED = False

    def _stand_for(self, dtype: Any) -> None:
        pass

    def _as_saved(self, codes: Tensor) -> Tensor:
        """The same bytes in the shape of a float layer's weight, which then refuses their dtype."""
        view = codes.reshape(list(codes.shape)[::-1])
        view.name = codes.name
        return view


class PackedLinearBase(QuantizedLinearBase):
    _CODES = "codes"
    _weight_dtype = "float32"

    @property
    def weight(self) -> QuantizedWeightDescription:
        shape, dtype = [self.in_features, self.out_features], getattr(paddle, self._weight_dtype)
        place = {"place": self.codes.place} if paddle.in_dynamic_mode() else {}
        return QuantizedWeightDescription(shape=shape, dtype=dtype, stop_gradient=True, **place)

    def _stand_for(self, dtype: Any) -> None:
        self._weight_dtype = dtype_name(dtype)

    def _apply(self, convert: Callable[..., Any], device: Any, dtype: Any, *arguments: Any, **options: Any) -> None:
        self._stand_for(convert(paddle.zeros([1], self._weight_dtype), None, dtype, True).dtype)
        super()._apply(convert, device, dtype, *arguments, **options)
