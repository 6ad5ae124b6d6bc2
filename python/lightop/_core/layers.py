"""The bases that layers are written on, with no framework.

`bind` gives a class its form for one framework, on the base of the same name in that backend's `layer_bases`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from .backend import Backend

if TYPE_CHECKING:
    _FrameworkLayer = Any
else:
    _FrameworkLayer = object


class Layer(_FrameworkLayer):
    _backend: ClassVar[Backend]


class LayerNormBase(Layer):
    eps_for: Callable[[Any], float]


class RMSNormBase(Layer):
    eps_for: Callable[[Any], float]


class GroupNormBase(Layer):
    norm_arguments: Callable[[], dict[str, Any]]


class BatchNorm1dBase(Layer):
    """Its `begin_step(x)` counts the batch as the stock layer does, and returns the arguments that go with it."""

    begin_step: Callable[[Any], dict[str, Any]]


class BatchNorm2dBase(Layer):
    begin_step: Callable[[Any], dict[str, Any]]


class BatchNorm3dBase(Layer):
    begin_step: Callable[[Any], dict[str, Any]]


class Conv2dBase(Layer):
    pads_with: Callable[[], str]
    conv_arguments: Callable[[], dict[str, Any]]


class QuantizedBase(Layer):
    """Its buffers keep their dtypes through casts, and `_loaded` sees each value that is loaded into one.

    Its state has `weight` in a shape that makes the framework refuse to load it into a float layer.
    """


class QuantizedLinearBase(QuantizedBase):
    """`_stand_for(dtype)` gives it the dtype of the float layer that it replaces."""


class PackedLinearBase(QuantizedLinearBase):
    """`quantize` puts it in models that read a float layer's `weight`, so on every framework the buffer is `codes`."""


def bind(written: type, backend: Backend, module: str) -> type:
    """The subclass that users meet, in `module`. A public base of `written` must have been bound before it."""
    bases = [backend.CLASSES[base.__name__] for base in written.__bases__ if base.__name__ in backend.CLASSES]
    if issubclass(written, Layer):
        role = next(base for base in written.__mro__ if base.__module__ == __name__)
        bases.append(getattr(backend.layer_bases, role.__name__))
    members = {"__module__": module, "__doc__": written.__doc__, "_backend": backend}
    bound = backend.CLASSES[written.__name__] = type(written.__name__, (written, *bases), members)
    return bound
