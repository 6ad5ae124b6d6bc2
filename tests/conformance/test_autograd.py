"""What each framework's autograd must do, or refuse, for every op."""

import pytest

from harness.specs import SPECS


@pytest.mark.parametrize("spec", SPECS.values(), ids=str)
@pytest.mark.parametrize("with_optional", [True, False])
def test_double_backward_raises(eager_framework, spec, with_optional):
    case = spec.case(without=() if with_optional else spec.optional)
    tensors = {name: eager_framework.tensor(array, name == "x") for name, array in case.tensors.items()}
    x = tensors["x"]
    outputs = getattr(eager_framework.api, spec.name)(**tensors, **case.options)
    y = outputs[0] if isinstance(outputs, tuple) else outputs

    def gradient_penalty():
        incoming = [eager_framework.tensor(case.grads[0])]
        (grad,) = eager_framework.grad([y], [x], incoming, create_graph=True)
        # x has a path of its own to the loss, so a lost path through `grad` would go unnoticed.
        eager_framework.grad([(grad * grad).sum() + (x * x).sum()], [x], None)

    with pytest.raises(
        RuntimeError, match=rf"lightop\.{spec}_backward has no gradient: double backward is not supported"
    ):
        gradient_penalty()
