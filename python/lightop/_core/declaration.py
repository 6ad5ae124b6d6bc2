"""The vocabulary that operators are declared in.

The core's checks and shape rules, and every adapter's registration, autograd and sharding, follow from
these declarations. Names and their order are part of the C ABI and of saved models, so a released op changes only by
growing: it gains optional inputs, and attributes whose defaults change nothing, marked with `since`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, Literal

from .expr import Expr, Known, Term

# In the order of lightop.h, so that a name's index is its value there.
DTYPES = (
    *("none", "float32", "float16", "bfloat16", "float64", "int8", "uint8"),
    *("int16", "int32", "int64", "bool", "complex64", "complex128", "other", "float8_e4m3fn", "float8_e5m2"),
)
ANY_DTYPE = tuple(name for name in DTYPES if name not in ("none", "other"))
FLOAT8S = ("float8_e4m3fn", "float8_e5m2")
FLOATS = ("float32", "float16", "bfloat16")
# PyTorch's dispatcher takes 64, and an op on a shard has two more.
_MOST_ARGUMENTS = 62


@dataclass(frozen=True, eq=False)
class Axes:
    """A name for one axis or, if variadic, for a run of any number. Tensors that share it must agree."""

    name: str
    variadic: bool = False
    # An extent that follows from other axes or from attributes, instead of from the first tensor that has it.
    derived: Expr | None = None
    # Each of its positions serves an equal run of that axis's, so the two are split together.
    groups: Axes | None = None

    @property
    def extent(self) -> Expr:
        return Term(f"{self.name}.extents[0]", (self.name,), lambda known: known[self.name][0])

    @property
    def count(self) -> Expr:
        return Term(f"{self.name}.count", (self.name,), lambda known: len(known[self.name]))


Shape = tuple[Axes | int, ...]


@dataclass(frozen=True, eq=False)
class Attr(Expr):
    """An option. A dtype attribute defaults to none; any other without a default is required."""

    name: str
    kind: Literal["bool", "int", "float", "dtype"]
    default: float | None = None
    # It may change from call to call without making a compiled graph stale.
    varies: bool = False
    # It is zero in a program that has been switched to evaluation.
    training_only: bool = False
    # The only values that an integer may have. The kernel gets an enum class of the same name.
    choices: type[IntEnum] | None = None
    # Those that a dtype attribute may name.
    dtypes: tuple[str, ...] = FLOATS
    # The first form of the op that has it. A release that adds arguments gives them the next number.
    since: int = 1
    # Where functions spell it differently: their arguments for it, from all the op's by name. Formulas need these.
    spelling: Callable[[Known], Known] | None = None

    @property
    def required(self) -> bool:
        return self.default is None and self.kind != "dtype"

    def cpp(self) -> str:
        return self.name

    def value(self, known: Known) -> Any:
        return known[self.name]

    def names(self) -> frozenset[str]:
        return frozenset({self.name})


@dataclass(frozen=True, eq=False)
class Input:
    name: str
    shape: Shape
    dtypes: tuple[str, ...] = FLOATS
    optional: bool = False
    differentiable: bool = False
    # The op updates it in place.
    mutable: bool = False
    # A shape that it must broadcast to. Its own is then a run of axes that no other input has.
    broadcasts_to: Shape | None = None
    # The kernel gets it with its two axes swapped.
    transposed: bool = False
    # An earlier input, whose dtype it must have.
    dtype_of: Input | None = None
    # A weight that the fast kernels want in the first input's dtype.
    lowers_with_input: bool = False
    # As for an attribute.
    since: int = 1

    @property
    def is_absent(self) -> Expr:
        return Term(f"!{self.name}", (self.name,), lambda known: self.name not in known, may_be_unknown=False)

    @property
    def is_present(self) -> Expr:
        return Term(f"bool({self.name})", (self.name,), lambda known: self.name in known, may_be_unknown=False)

    @property
    def rank(self) -> Expr:
        return Term(f"{self.name}.rank()", (self.name,), lambda known: len(known[self.name]))

    @property
    def elements(self) -> Expr:
        return Term(f"elements_if_known({self.name})", (self.name,), lambda known: math.prod(known[self.name]))

    def extent(self, axis: Attr | int) -> Expr:
        """An earlier check must keep `axis` in range."""
        if isinstance(axis, int):
            return Term(f"extent_if_known({self.name}, {axis})", (self.name,), lambda known: known[self.name][axis])
        text = f"extent_if_known({self.name}, {axis.name})"
        return Term(text, (self.name, axis.name), lambda known: known[self.name][known[axis.name]])


@dataclass(frozen=True, eq=False)
class Output:
    name: str
    shape: Shape
    # The first that is given wins. With none given, the output is not produced.
    dtype: tuple[Attr | Input | str, ...]
    produced_if: Expr | None = None
    # An attribute here switches the output's gradient on.
    differentiable: bool | Attr = False
    # With this attribute set, axis 1 is stored innermost.
    channels_last: Attr | None = None
    # Inputs that reach no other output. It is absent if the first is, and their gradients are absent if its own is.
    own_inputs: tuple[Input, ...] = ()

    @property
    def condition(self) -> Expr | None:
        """What decides whether it is produced, beside its dtype."""
        if not self.own_inputs or not self.own_inputs[0].optional:
            return self.produced_if
        return self.own_inputs[0].is_present & self.produced_if if self.produced_if else self.own_inputs[0].is_present

    @property
    def is_conditional(self) -> bool:
        """Whether some calls do not produce it."""
        return self.condition is not None or all(isinstance(source, Attr) for source in self.dtype)


@dataclass(frozen=True)
class Check:
    """Fails with "<subject> must <expectation>, got <value>"."""

    condition: Expr
    subject: str
    expectation: str | tuple[str | Expr, ...]
    value: Expr | int


@dataclass(frozen=True)
class Backward:
    """What the gradient needs. The gradient op is derived from it."""

    saves: tuple[Input | Output, ...]
    attrs: tuple[Attr, ...] = ()
    # An input that is just added to the op's one differentiable output. Its gradient is the incoming one,
    # which an adapter may hand on without a copy.
    addend: Input | None = None
    # A second derivative runs the op's formula on the saved inputs, with zeros for the other differentiable ones. Where
    # that would change the gradient, this gives arguments that do not, from the saved tensors by name.
    restores: Callable[[Known], Known] | None = None
    # Inputs that affect just one of several differentiable outputs. They get no gradient, not zeros, if it gets none.
    only_through: Mapping[Input, Output] = field(default_factory=dict)


@dataclass(frozen=True)
class Reordering:
    """Says that an op only moves its one input's axes, so that any may be split and any dtype is kept.

    `result` is `source` in the order that the attribute holds, as common_kernels/runtime/axis_order.h packs it.
    """

    order: Attr
    source: Axes
    result: Axes

    def missing_extents(self, known: Known) -> Known:
        """Those of either run of axes, from those of the other."""
        given = self.source if self.source.name in known else self.result
        extents = known[given.name]
        axes = [known[self.order.name] >> 4 * place & 15 for place in range(len(extents))]
        if given is self.source:
            return {self.result.name: tuple(extents[axis] for axis in axes)}
        return {self.source.name: tuple(extents[axes.index(axis)] for axis in range(len(axes)))}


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
    switches: Mapping[str, bool | int] = field(default_factory=dict)
    # Axes that may be split across devices. Inputs without them are then replicated, and outputs
    # without them are partial sums.
    shardable: tuple[Axes, ...] = ()
    # An attribute that names one of those axes, which must stay whole.
    whole_axis: Attr | None = None
    reordering: Reordering | None = None
    backward: Backward | None = None
    # What runs instead in a program that has been switched to evaluation, if the inputs that it needs are there.
    # It has the same tensors, and some of these attributes, in the same order.
    evaluation: Op | None = None

    def __post_init__(self) -> None:
        # Later arguments may be declared anywhere, and still leave the positions of earlier ones alone.
        for group in ("inputs", "attrs"):
            object.__setattr__(self, group, tuple(sorted(getattr(self, group), key=lambda each: each.since)))
        for fault in self._faults():
            raise ValueError(f"the declaration of {self.name} is wrong: {fault}")

    def _faults(self) -> Iterator[str]:
        for each in self.arguments:
            if each.since > 1 and (each.required if isinstance(each, Attr) else not each.optional):
                yield f"earlier programs lack {each.name}, so it must be optional or have a default"
        if len(self.arguments) > _MOST_ARGUMENTS:
            yield f"PyTorch takes at most {_MOST_ARGUMENTS} arguments"
        if not self.outputs and not self.updated:
            yield "it must have an output, or update an input"
        if any(self.inputs[index].differentiable for index in self.updated):
            yield "an input that is updated in place cannot be differentiable"
        if self.updated and any(output.is_conditional for output in self.outputs):
            yield "torch.compile needs an op that updates an input to produce every output"
        if any(y.own_inputs and (self.updated or y.own_inputs[0].shape != y.shape) for y in self.outputs):
            yield "an output's first own input must have its shape, and such an op cannot update an input"
        if self.updated and self.shardable:
            yield "an op that updates an input cannot be split, or each rank would write something else"

    @cached_property
    def forms(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(each.since for each in self.arguments))

    @cached_property
    def arguments(self) -> tuple[Input | Attr, ...]:
        """In the order of PyTorch's schema: the first form's inputs and attributes, then the next form's, and so on."""
        return tuple(sorted((*self.inputs, *self.attrs), key=lambda each: each.since))

    @cached_property
    def parameters(self) -> tuple[Input | Attr, ...]:
        """What a backend's `call` takes, by position. Those that have defaults may be left off the end."""
        return tuple(each for each in self.arguments if each is not FOR_BACKWARD)

    @cached_property
    def updated(self) -> tuple[int, ...]:
        """The inputs that it writes to."""
        return tuple(index for index, tensor in enumerate(self.inputs) if tensor.mutable)

    @cached_property
    def shape_givers(self) -> tuple[int, ...]:
        """The first of each output's own inputs."""
        return tuple(sorted(self.inputs.index(output.own_inputs[0]) for output in self.outputs if output.own_inputs))

    def split(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Every input and every attribute, from the arguments of `call`."""
        defaults, inputs, attrs = self._places
        filled = (*arguments, *defaults[len(arguments) :])
        return [filled[place] for place in inputs], [filled[place] for place in attrs]

    @cached_property
    def _places(self) -> tuple[list[Any], list[int], list[int]]:
        order = (*self.parameters, FOR_BACKWARD)
        defaults = [each.default if isinstance(each, Attr) else None for each in order]
        return defaults, [order.index(each) for each in self.inputs], [order.index(each) for each in self.attrs]

    @cached_property
    def gradient(self) -> Op | None:
        """The op `<name>_backward`.

        It takes `grad_<output>` for each differentiable output, and the saved tensors. Where there are
        several incoming gradients, an absent one means zero.
        It gives `grad_<input>` in the dtype `grad_<input>_dtype`, and skips it where that is none.
        """
        if self.backward is None:
            return None
        results = [output for output in self.outputs if output.differentiable]
        dtypes = self.inputs[0].dtypes if self.reordering else FLOATS
        incoming = [Input(f"grad_{o.name}", o.shape, dtypes, optional=len(results) > 1) for o in results]
        saved = [_saved_input(tensor) for tensor in self.backward.saves]
        wanted = {i: Attr(f"grad_{i.name}_dtype", "dtype", since=i.since) for i in self.inputs if i.differentiable}
        layouts = {output.shape: output.channels_last for output in results}
        reached = {i: grad.is_present for o, grad in zip(results, incoming, strict=True) for i in o.own_inputs}
        gradient = Op(
            name=f"{self.name}_backward",
            kernel=f"{self.kernel}_backward",
            inputs=(*incoming, *saved),
            outputs=tuple(
                Output(f"grad_{i.name}", i.shape, (dtype,), reached.get(i), channels_last=layouts.get(i.shape))
                for i, dtype in wanted.items()
            ),
            attrs=(*self.backward.attrs, *wanted.values()),
            switches=self.switches,
            shardable=self.shardable,
            whole_axis=self.whole_axis,
            reordering=self.reordering,
        )
        names = {item.name for group in (gradient.inputs, gradient.attrs, gradient.axes) for item in group}
        return replace(gradient, checks=tuple(check for check in self.checks if check.condition.names() <= names))

    @cached_property
    def is_restorable(self) -> bool:
        """Whether what backward saves gives a call that has the same derivatives."""
        if self.backward is None or self.backward.restores:
            return self.backward is not None
        saves = self.backward.saves
        lost = [tensor for tensor in self.inputs if tensor not in saves and not (tensor.mutable and tensor.optional)]
        reads_a_result = any(output.differentiable and output in saves for output in self.outputs)
        return all(tensor.differentiable and not reads_a_result for tensor in lost)

    @cached_property
    def axes(self) -> tuple[Axes, ...]:
        shapes = [tensor.shape for tensor in self.inputs] + [tensor.shape for tensor in self.outputs]
        return tuple(dict.fromkeys(axes for shape in shapes for axes in shape if isinstance(axes, Axes)))


def _saved_input(tensor: Input | Output) -> Input:
    if isinstance(tensor, Input):
        return replace(tensor, differentiable=False, mutable=False)
    fixed_dtypes = tuple(source for source in tensor.dtype if isinstance(source, str))
    return Input(tensor.name, tensor.shape, fixed_dtypes if fixed_dtypes == tensor.dtype else FLOATS)
