"""An op's test spec, one call of it, and the comparison of a result with the oracle."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from . import philox
from .arrays import Array, last_place, random_array
from .autodiff import Variable, gradients

# Twice float32's unit roundoff, times the oracle's running bound. It is the same for every op and device.
ARITHMETIC_ERROR = 2.0**-23


@dataclass(frozen=True)
class Spec:
    """All that the generic checks need to know about an op."""

    name: str
    # (mask, **tensors as Variables, **options) -> [(Variable, dtype), ...]. mask(shape) says what is kept.
    reference: Callable
    # (shape) -> {argument: its shape}
    tensor_shapes: Callable
    optional: tuple[str, ...]
    options: dict
    variants: tuple[dict, ...]  # other values of the options, each worth a case
    shapes: tuple[tuple[int, ...], ...]  # the first is small and ordinary
    empty_shapes: tuple[tuple[int, ...], ...]
    large_shapes: dict[str, tuple[tuple[int, ...], ...]]  # by device: enough to reach every path of its kernels
    shape_strategy: object
    # For random ops: () -> (tensors, a function from the outputs for those tensors to the mask)
    mask_probe: Callable | None = None

    def __str__(self):
        return self.name

    def case(self, shape=None, dtype="float32", dtypes=None, without=(), **options):
        """A random call. `dtypes` overrides `dtype` for some of the tensors."""
        shape = self.shapes[0] if shape is None else shape
        rng = np.random.default_rng(zlib.crc32(repr((self.name, shape)).encode()))
        tensors = {
            name: random_array(rng, tensor_shape, (dtypes or {}).get(name, dtype), mean=0.5)
            for name, tensor_shape in self.tensor_shapes(shape).items()
            if name not in without
        }
        return self.case_with(tensors, **options)

    def case_with(self, tensors, **options):
        case = Case(self, tensors, self.options | options, (), tuple(tensors))
        rng = np.random.default_rng(1)
        outputs = case.evaluate(lambda shape: np.ones(shape, bool))[1]
        return replace(case, grads=tuple(random_array(rng, output.shape, dtype) for output, dtype in outputs))


@dataclass(frozen=True)
class Case:
    spec: Spec
    tensors: dict[str, Array] = field(repr=False)
    options: dict
    grads: tuple[Array | None, ...] = field(repr=False)  # incoming, for each output
    wanted: tuple[str, ...]  # the tensors that require a gradient

    def with_tensors(self, **tensors):
        return replace(self, tensors=self.tensors | tensors)

    def with_options(self, **options):
        return replace(self, options=self.options | options)

    def evaluate(self, mask):
        variables = {name: Variable(array.values, dtype=array.dtype) for name, array in self.tensors.items()}
        options = {name: value for name, value in self.options.items() if name != "seed"}
        with np.errstate(all="ignore"):
            return variables, self.spec.reference(mask, **variables, **options)


@dataclass
class Result:
    outputs: list[Array]
    grads: dict[str, Array]

    def named(self):
        return {f"output {i}": a for i, a in enumerate(self.outputs)} | {f"grad {n}": a for n, a in self.grads.items()}


def expected(case, mask=None):
    """The oracle's (value with its bound, dtype), named as in Result.named."""
    variables, outputs = case.evaluate(
        mask or (lambda shape: philox.kept(shape, case.options["p"], case.options["seed"]))
    )
    wanted = [variables[name] for name in case.wanted]
    with np.errstate(all="ignore"):
        grads = gradients([output for output, _ in outputs], [g and g.values for g in case.grads], wanted)
    answers = {f"output {index}": (output.data, dtype) for index, (output, dtype) in enumerate(outputs)}
    return answers | {f"grad {name}": (g, variables[name].dtype) for name, g in zip(case.wanted, grads, strict=True)}


def assert_matches(result, answers, context=""):
    assert result.named().keys() == answers.keys(), context
    for name, got in result.named().items():
        want, dtype = answers[name]
        assert (got.dtype, got.shape) == (dtype, want.value.shape), f"{name} of {context}"
        with np.errstate(invalid="ignore"):
            arithmetic = ARITHMETIC_ERROR * want.size
            tolerance = arithmetic + last_place(np.abs(want.value) + arithmetic, dtype) / 2
            close = (np.abs(got.values - want.value) <= tolerance) | (got.values == want.value)
        wrong = ~np.where(np.isfinite(want.value), close, ~np.isfinite(got.values))
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            raise AssertionError(
                f"{name} of {context}: {wrong.sum()} of {wrong.size} values are wrong. At {at} it is "
                f"{got.values[at]!r}, not {want.value[at]!r} within {tolerance[at]:.2e}"
            )


def check(driver, case):
    """Runs the case and compares all its outputs and gradients with the oracle."""
    result = driver.run(case)
    tensors = {name: (array.shape, array.dtype, array.layout) for name, array in case.tensors.items()}
    assert_matches(result, expected(case), f"{case.spec} with {tensors} and {case.options}")
    return result


def assert_same_bits(first, second):
    """But for the sign of zero, which reading gradients out of a graph loses."""
    assert first.named().keys() == second.named().keys()
    for name, array in first.named().items():
        assert array.dtype == second.named()[name].dtype, name
        assert (array.values + 0).tobytes() == (second.named()[name].values + 0).tobytes(), name
