"""The base of the quantised layers on PyTorch and OneFlow, whose modules cast and load alike."""

from collections.abc import Callable
from typing import Any

from .stored_form import flat_shape

# transformers' names for a block's stacked weights.
_FLOAT_EXPERTS = ("gate_up_proj", "down_proj")


class GuardedBuffers:
    """Comes before the framework's module. Buffers keep their dtypes, and `_loaded` sees each new value."""

    _buffers: Any
    _loaded: Callable[..., Any]
    _CODES = "weight"  # the buffer that is the state's `weight`

    def _apply(self, fn: Callable[[Any], Any], *arguments: Any, **options: Any) -> Any:
        def keeping_dtype(buffer: Any) -> Any:
            converted = fn(buffer)
            if converted.dtype == buffer.dtype:
                return converted
            return buffer if getattr(buffer, "is_global", False) else buffer.to(converted.device)

        return super()._apply(keeping_dtype, *arguments, **options)  # type: ignore[misc]

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)  # type: ignore[misc]
        # A float layer would convert int8 values of its own shape without a word. Tracers ask for the variables.
        codes = state.pop(prefix + self._CODES)
        state[prefix + "weight"] = codes if keep_vars else codes.reshape(flat_shape(codes.shape))

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *others: Any
    ) -> None:
        """`state` is the framework's copy."""
        for name, buffer in self._buffers.items():
            key = prefix + ("weight" if name == self._CODES else name)
            if buffer is not None and key in state:
                state[prefix + name] = self._loaded(name, state.pop(key), prefix + "format" in state)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *others)  # type: ignore[misc]
        if prefix + self._CODES in missing:
            missing[missing.index(prefix + self._CODES)] = prefix + "weight"


class RefusedByFloatExperts:
    """Comes before the module of a block of experts."""

    w1: Any

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """A float block that finds its keys missing may only warn, and stay random. At a wrong shape it raises."""
        super()._save_to_state_dict(state, prefix, keep_vars)  # type: ignore[misc]
        if not keep_vars:  # tracers ask for the variables
            state.update({prefix + name: self.w1.format.new_zeros([1, 2, 1]) for name in _FLOAT_EXPERTS})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        for key in (prefix + name for name in _FLOAT_EXPERTS):
            if key in state and list(state[key].shape) == [1, 2, 1]:
                del state[key]
        super()._load_from_state_dict(state, prefix, *others)  # type: ignore[misc]
