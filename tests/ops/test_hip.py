"""What the teller says in a HIP build, and which of that build's own kernels run."""

import pytest

from lightop import teller
from lightop._core import abi
from lightop._ops import OPS
from lightop._tools.tune.convolution import last_trial, on_trial
from tests.ops.quant_gemm.cases import FORMS, Product, block_case, dense_case, linear_case, moe_case

pytestmark = pytest.mark.hip


def tell(name, tensors, attrs):
    inputs = [tensors.get(tensor.name) for tensor in OPS[name].inputs]
    types = [None if array is None else abi.TensorType(array.shape, array.dtype) for array in inputs]
    verdict = abi.tell(OPS[name], types, attrs, "cuda")
    return bool(verdict.supported), bool(verdict.profitable), verdict.reason.decode()


def test_quantised_gemms_are_accepted(gpu_c_abi):
    for case in [
        dense_case(),
        *(make(forms[0]) for forms in FORMS.values() for make in (linear_case, moe_case, block_case)),
    ]:
        name, options = case.spec.lower(case)
        attrs = {attr.name: options[attr.name] for attr in OPS[name].attrs if attr.name in options}
        assert tell(name, options | case.tensors, attrs)[:2] == (True, True)


def test_few_rows_are_streamed_and_many_are_staged(gpu_c_abi):
    for rows, tactics in [(1, ["streamed", "staged"]), (40, ["staged", "streamed"])]:
        with on_trial(""):
            gpu_c_abi.run(dense_case(Product(rows, 48, 24)))
        assert last_trial()[1] == tactics


def test_only_depthwise_convolutions_are_accepted(gpu_c_abi):
    def ask(weight_shape, groups):
        return teller.conv2d(
            (1, 9, 9, 32), weight_shape, dtype="float16", device="cuda", groups=groups, data_format="NHWC"
        )

    assert ask((32, 1, 3, 3), 32)[:2] == (True, True)
    assert ask((32, 32, 3, 3), 1) == (False, False, "in a HIP build a convolution must be depthwise")


def test_attention_runs_but_does_not_pay(gpu_c_abi):
    operands = dict.fromkeys("qkv", abi.TensorType((2, 4, 64, 64), "float16"))
    assert tell("attention_bhsd", operands, {"p": 0.0}) == (
        True,
        False,
        "a HIP build has only the slow baseline for attention",
    )
