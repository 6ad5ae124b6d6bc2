"""The vocabulary that operators are declared in.

The core's checks and shape rules, and every adapter's registration, autograd and sharding, follow from
these declarations. Names and their order are part of the C ABI and of saved models.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from .expr import Expr, Term

# In the order of lightop.h, so that a name's index is its value there.
DTYPES = (
    *("none", "float32", "float16", "bfloat16", "float64", "int8", "uint8"),
    *("int16", "int32", "int64", "bool", "complex64", "complex128", "other"),
)
FLOATS = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Axes:
    """A name for one axis or, if variadic, for a run of any number. Tensors that share it must agree."""

    name: str
    variadic: bool = False


Shape = tuple[Axes | int, ...]


@dataclass(frozen=True, eq=False)
class Attr(Expr):
    """An option. A dtype attribute defaults to none; any other without a default is required."""

    name: str
    kind: Literal["bool", "int", "float", "dtype"]
    default: float | None = None

    @property
    def required(self) -> bool:
        return self.default is None and self.kind != "dtype"

    def cpp(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Input:
    name: str
    shape: Shape
    dtypes: tuple[str, ...] = FLOATS
    optional: bool = False
    differentiable: bool = False

    @property
    def rank(self) -> Expr:
        return Term(f"{self.name}.rank()", may_be_unknown=True)


@dataclass(frozen=True, eq=False)
class Output:
    name: str
    shape: Shape
    # The first that is given wins. With none given, the output is not produced.
    dtype: tuple[Attr | Input | str, ...]
    produced_if: Expr | None = None
    # An attribute here switches the output's gradient on.
    differentiable: bool | Attr = False


@dataclass(frozen=True)
class Check:
    """Fails with "<subject> must <expectation>, got <value>"."""

    condition: Expr
    subject: str
    expectation: str
    value: Expr


@dataclass(frozen=True)
class Backward:
    """What the gradient needs. The gradient op is derived from it."""

    saves: tuple[Input | Output, ...]
    attrs: tuple[Attr, ...] = ()


# Autograd sets this when it records a call, so outputs that only backward reads cost inference nothing.
FOR_BACKWARD = Attr("for_backward", "bool", False)


@dataclass(frozen=True, eq=False)
class Op:
    """One operator. Ops may share a kernel, which then takes the union of their arguments."""

    name: str
    kernel: str
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    attrs: tuple[Attr, ...] = ()
    checks: tuple[Check, ...] = ()
    # Kernel arguments that this op fixes.
    switches: Mapping[str, bool] = field(default_factory=dict)
    # Axes that may be split across devices. Inputs without them are then replicated, and outputs
    # without them are partial sums.
    shardable: tuple[Axes, ...] = ()
    backward: Backward | None = None

    @cached_property
    def gradient(self) -> Op | None:
        """The op `<name>_backward`.

        It takes `grad_<output>` for each differentiable output, absent meaning zero, and the saved tensors.
        It gives `grad_<input>` in the dtype `grad_<input>_dtype`, and skips it where that is none.
        """
        if self.backward is None:
            return None
        incoming = [Input(f"grad_{o.name}", o.shape, optional=True) for o in self.outputs if o.differentiable]
        saved = [_saved_input(tensor) for tensor in self.backward.saves]
        wanted = {i: Attr(f"grad_{i.name}_dtype", "dtype") for i in self.inputs if i.differentiable}
        return Op(
            name=f"{self.name}_backward",
            kernel=f"{self.kernel}_backward",
            inputs=(*incoming, *saved),
            outputs=tuple(Output(f"grad_{i.name}", i.shape, (dtype,)) for i, dtype in wanted.items()),
            attrs=(*self.backward.attrs, *wanted.values()),
            checks=tuple(c for c in self.checks if c.subject in {a.name for a in self.backward.attrs}),
            switches=self.switches,
            shardable=self.shardable,
        )


def _saved_input(tensor: Input | Output) -> Input:
    if isinstance(tensor, Input):
        return replace(tensor, differentiable=False)
    fixed_dtypes = tuple(source for source in tensor.dtype if isinstance(source, str))
    return Input(tensor.name, tensor.shape, fixed_dtypes if fixed_dtypes == tensor.dtype else FLOATS)
