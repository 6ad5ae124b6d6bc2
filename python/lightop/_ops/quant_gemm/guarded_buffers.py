"""The base of the quantised layers on PyTorch and OneFlow, whose modules cast and load alike."""

from collections.abc import Callable, Mapping
from typing import Any


class GuardedBuffers:
    """Comes before the framework's module. Buffers keep their dtypes, and `_check_loaded` sees each new value."""

    _buffers: Any
    _check_loaded: Callable[..., None]

    def _apply(self, fn: Callable[[Any], Any], *arguments: Any, **options: Any) -> Any:
        def keeping_dtype(buffer: Any) -> Any:
            converted = fn(buffer)
            if converted.dtype == buffer.dtype:
                return converted
            return buffer if getattr(buffer, "is_global", False) else buffer.to(converted.device)

        return super()._apply(keeping_dtype, *arguments, **options)  # type: ignore[misc]

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *arguments: Any) -> None:
        for name, buffer in self._buffers.items():
            if buffer is not None and prefix + name in state:
                self._check_loaded(name, state[prefix + name])
        super()._load_from_state_dict(state, prefix, *arguments)  # type: ignore[misc]
