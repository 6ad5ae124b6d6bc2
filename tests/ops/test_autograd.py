"""What each framework's autograd must do, or refuse, for every op."""

import functools

import pytest

from lightop._ops import OPS
from tests.ops import SPECS
from tests.oracle import philox
from tests.oracle.autodiff import Variable, gradients
from tests.oracle.comparison import assert_matches


@pytest.mark.parametrize("spec", [spec for spec in SPECS.values() if spec.case().wanted], ids=str)
@pytest.mark.parametrize("with_optional", [True, False])
def test_double_backward_raises(eager_paddle_or_oneflow, spec, with_optional):
    framework = eager_paddle_or_oneflow
    case = spec.case(None, spec.dtypes_on(framework.device)[0], without=() if with_optional else spec.optional)
    op = OPS[spec.lower(case.declared)[0]]
    tensors = {name: framework.tensor(array, name == case.main) for name, array in case.tensors.items()}
    x = tensors[case.main]
    outputs = getattr(framework.api, spec.function_name)(**case.absent | tensors, **case.options)
    y = outputs[0] if isinstance(outputs, tuple) else outputs

    def gradient_penalty():
        # A linear op's gradient depends on x only if the incoming one does.
        is_linear = all(saved in op.inputs and not saved.differentiable for saved in op.backward.saves)
        incoming = [y * 2 if is_linear else framework.tensor(case.grads[0])]
        (grad,) = framework.grad([y], [x], incoming, create_graph=True)
        # x has a path of its own to the loss, so a lost path through `grad` would go unnoticed.
        framework.grad([(grad * grad).sum() + (x * x).sum()], [x], None)

    with pytest.raises(
        RuntimeError, match=rf"lightop\.{op.name}_backward has no gradient: double backward is not supported"
    ):
        gradient_penalty()


@pytest.mark.parametrize("name", ["layernorm", "rmsnorm", "droppath", "bias_gelu", "softmax", "gn_silu"])
def test_backward_leaves_a_shared_gradient_alone(framework, name):
    spec = SPECS[name]
    case = spec.case(without=spec.optional)

    def op(x):
        return getattr(framework.api, name)(x, **case.options)

    result = framework.prepare(lambda x: x + op(op(x)), case.tensors, case.grads, ("x",))()
    assert_composition(result, case, lambda formula, x: x + formula(x=formula(x=x)))


def test_a_gradient_that_is_handed_on_is_not_then_changed(framework):
    """The residual's gradient is the incoming tensor itself, and here more is added to it."""
    case = SPECS["add_dropout"].case()

    def block(op, x):
        return op(x=x * 2, residual=op(x=x, residual=x)) + x

    op = functools.partial(framework.api.add_dropout, **case.options)
    result = framework.prepare(lambda x: block(op, x), {"x": case.tensors["x"]}, case.grads, ("x",))()
    assert_composition(result, case, block)


def assert_composition(result, case, compose):
    options = dict(case.options)
    mask = functools.partial(philox.kept, p=options.get("p"), seed=options.pop("seed", None))

    def formula(**tensors):
        for tensor in tensors.values():
            tensor.dtype = "float32"
        return case.spec.reference(mask, **tensors, **options)[0][0]

    x = Variable(case.tensors["x"].values)
    y = compose(formula, x)
    (grad,) = gradients([y], [case.grads[0].values], [x])
    assert_matches(result, {"output 0": (y.data, "float32"), "grad x": (grad, "float32")})
