"""The switch for predictors whose `Config` other code builds, as PaddleOCR and PaddleX do."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import paddle

from ._inference import switched_copy

_open_blocks: list[object] = []
_create_predictor = paddle.inference.create_predictor
_init_pool = paddle.inference.PredictorPool.__init__


def _as_asked(config: Any) -> Any:
    return switched_copy(config) if _open_blocks and isinstance(config, paddle.inference.Config) else config


@functools.wraps(_create_predictor)
def _create_predictor_as_asked(config: Any) -> Any:
    return _create_predictor(_as_asked(config))


@functools.wraps(_init_pool)
def _init_pool_as_asked(pool: Any, config: Any, size: int) -> None:
    _init_pool(pool, _as_asked(config), size)


def _wrap_makers_of_predictors() -> None:
    """Also where a module has imported the function by name. Outside a block the wrappers only call through."""
    paddle.inference.PredictorPool.__init__ = _init_pool_as_asked
    for module in list(sys.modules.values()):
        if not issubclass(type(module), ModuleType):
            continue
        names = ModuleType.__getattribute__(module, "__dict__")  # which does not wake a lazy module
        if names is not globals():
            names.update(
                {name: _create_predictor_as_asked for name, f in list(names.items()) if f is _create_predictor}
            )


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Gives `enable` to every predictor that is made inside the block, on any thread, whoever built its config.

    The predictors and their clones keep lightop's kernels after the block. The configs are not changed.
    """
    _wrap_makers_of_predictors()
    block = object()
    _open_blocks.append(block)
    try:
        yield
    finally:
        _open_blocks.remove(block)
