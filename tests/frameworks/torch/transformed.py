"""A call of every function as one of its float tensors alone, beside the same call of its formula in float64.

The calls come from the Specs, and from the formulas' examples for a function that has no generic Spec.
"""

import inspect

import pytest
import torch

from lightop._ops import FORMULAS, HOME_OF
from lightop._tools.bench.host import make_host
from lightop._tools.bench.trial import Trial
from lightop.torch._backend import stock
from tests import drivers
from tests.ops import SPECS


def mapped(function, value):
    return tuple(mapped(function, each) for each in value) if isinstance(value, tuple) else function(value)


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


class Call:
    def __init__(self, name, arguments, varied, results=None):
        self.formula, self.arguments, self.varied = FORMULAS[name], arguments, varied
        self.results = results
        values = [arguments[name] for name in varied]
        self.inputs = tuple(x.detach() for value in values for x in (value if isinstance(value, tuple) else [value]))

    def __call__(self, *inputs):
        return self._run(self.formula.function, inputs, lambda tensor: tensor)

    def exact(self, *inputs):
        def body(*positional, **named):
            named |= {"out_dtype": torch.float64} if self.formula.takes("out_dtype") else {}
            return self.formula.on(stock.composed, *positional, **named)

        return self._run(body, inputs, torch.Tensor.double)

    def _run(self, function, inputs, convert):
        given, arguments = iter(inputs), dict(self.arguments)
        for name in self.varied:
            arguments[name] = mapped(lambda _: next(given), arguments[name])
        arguments = {name: mapped(lambda v: convert(v) if is_float(v) else v, each) for name, each in arguments.items()}
        # Each call updates copies, which under vmap are batched like the inputs.
        for name in self.formula.updates:
            if arguments[name] is not None and arguments.get("training", True):
                arguments[name] = arguments[name] + inputs[0].detach().sum().to(arguments[name].dtype) * 0
        bound = inspect.BoundArguments(self.formula.__signature__, arguments)
        result = function(*bound.args, **bound.kwargs)
        return tuple(y for y in result[: self.results] if y is not None) if isinstance(result, tuple) else (result,)


def of_case(case, device):
    driver = drivers.make(drivers.Key("torch", "eager", device))
    tensors = {name: driver.tensor(array) for name, array in case.tensors.items()}
    return Call(
        case.spec.function_name, case.absent | tensors | case.options, case.wanted or (case.main,), case.spec.results
    )


def of_example(name, device):
    formula = FORMULAS[name]
    torch.manual_seed(0)
    given = Trial(make_host("torch", device), formula, formula.examples[0], formula.examples[0].checked, "float32")
    arguments = given.arguments()
    varied = [name for name, each in arguments.items() if is_float(each[0] if isinstance(each, tuple) else each)]
    return Call(
        name, {name: mapped(lambda v: v.detach() if is_float(v) else v, v) for name, v in arguments.items()}, varied
    )


def _spec_call(spec, label, **options):
    return pytest.param(lambda device: of_case(spec.case(**options), device), id=f"{spec}-{label}")


def example_calls(*names):
    return [pytest.param(lambda device, name=name: of_example(name, device), id=name) for name in names]


LOSSES = ("loss_ctc", "loss_rnnt")
QUANTISED = tuple(name for name in FORMULAS if ".quant_gemm." in HOME_OF[name])
_DIFFERENTIABLE = [spec for spec in SPECS.values() if spec.case().wanted and spec.name not in LOSSES]
_OTHERS = sorted(FORMULAS.keys() - {spec.name for spec in _DIFFERENTIABLE} - {*LOSSES, *QUANTISED})

FUNCTIONS = [_spec_call(spec, "first") for spec in _DIFFERENTIABLE] + example_calls(*_OTHERS)
FORMS = [_spec_call(s, i, **form) for s in _DIFFERENTIABLE for i, form in enumerate(s.forms)] + example_calls(*_OTHERS)
VARIANTS = [
    *FORMS,
    *(
        _spec_call(s, f"variant{i}", **options)
        for s in _DIFFERENTIABLE
        for i, options in enumerate(s.variants)
        if "out_dtype" not in options
    ),
    *(_spec_call(s, "bare", without=s.optional) for s in _DIFFERENTIABLE if s.optional),
]
EMPTY = [_spec_call(s, i, shape=shape) for s in _DIFFERENTIABLE for i, shape in enumerate(s.empty_shapes)]
# Their padding holds NaN, which only the ops and their own formulas pass over.
RAGGED_LOSSES = [
    _spec_call(SPECS[name], i, **options)
    for name in LOSSES
    for i, options in enumerate((*SPECS[name].forms, *SPECS[name].variants))
]


def noise_like(tensors, *batch):
    generator = torch.Generator().manual_seed(1)
    return tuple(torch.randn((*batch, *t.shape), generator=generator).to(t.device) for t in tensors)


def assert_near(got, exact, tolerance=2e-5):
    """Relative to each tensor's largest value, or to 1."""
    for own, want in zip(got, exact, strict=True):
        largest = max(want.abs().max().item(), 1)
        torch.testing.assert_close(own.double(), want.double(), rtol=0, atol=tolerance * largest)
