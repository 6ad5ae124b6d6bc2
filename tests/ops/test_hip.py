"""What a HIP build leaves out is declined by the teller, and refused in the same words."""

import pytest

from lightop import teller
from lightop._core import abi
from lightop._ops import OPS
from tests.ops.quant_gemm.cases import FORMS, block_case, dense_case, laid_out, linear_case, moe_case, quantize_case
from tests.oracle.arrays import LAYOUTS
from tests.oracle.comparison import check

pytestmark = pytest.mark.hip

NO_GEMMS = "the quantised GEMMs need NVIDIA's tensor cores, and this is a HIP build"


def tell(name, tensors, attrs):
    inputs = [tensors.get(tensor.name) for tensor in OPS[name].inputs]
    types = [None if array is None else abi.TensorType(array.shape, array.dtype) for array in inputs]
    verdict = abi.tell(OPS[name], types, attrs, "cuda")
    return bool(verdict.supported), bool(verdict.profitable), verdict.reason.decode()


def test_quantised_gemms_are_declined_and_refused(gpu_c_abi):
    for case in [
        dense_case(),
        *(make(forms[0]) for forms in FORMS.values() for make in (linear_case, moe_case, block_case)),
    ]:
        name, options = case.spec.lower(case)
        attrs = {attr.name: options[attr.name] for attr in OPS[name].attrs if attr.name in options}
        assert tell(name, options | case.tensors, attrs) == (False, False, NO_GEMMS)
        with pytest.raises(RuntimeError, match=NO_GEMMS):
            gpu_c_abi.run(case)


def test_quantising_stays(gpu_c_abi):
    """At the layouts and empty shapes that other builds check beside their GEMMs."""
    for layout in LAYOUTS:
        check(gpu_c_abi, laid_out(quantize_case((4, 256), "float16"), layout))
    for shape in [(0, 16), (3, 0), (2, 0, 5)]:
        check(gpu_c_abi, quantize_case(shape))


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
