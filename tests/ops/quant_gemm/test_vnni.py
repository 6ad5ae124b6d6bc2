"""The CPU's integer products use VNNI where the processor has it, so other tests miss the plain kernels there."""

import itertools

import numpy as np
import pytest

from lightop._tools.tune.convolution import last_trial, on_trial
from tests.ops.quant_gemm.cases import (
    FORMS,
    Product,
    Routed,
    block_case,
    dense_case,
    laid_out,
    linear_case,
    moe_case,
    with_values,
)
from tests.oracle.comparison import assert_same_bits, check

# Each size of tile, and more rows than one has.
ROW_COUNTS = (*range(1, 14), 29)


@pytest.fixture
def check_both(cpu_c_abi):
    """Checks the plain kernels against the oracle, and VNNI's against their bits."""

    def run(case):
        with on_trial("plain"):
            plain = check(cpu_c_abi, case)
        with on_trial(""):
            assert_same_bits(cpu_c_abi.run(case), plain)
        return plain.outputs[0].values

    return run


def test_vnni_is_used_where_the_processor_has_it(cpu_c_abi):
    with open("/proc/cpuinfo") as facts:
        has_vnni = {"avx2": "avx_vnni", "avx512": "avx512_vnni"}.get(cpu_c_abi.mode) in facts.read().split()
    with on_trial(""):
        cpu_c_abi.run(dense_case())
    assert last_trial()[1] == (["vnni", "plain"] if has_vnni else ["plain"])


def test_dense_products(check_both):
    for rows in ROW_COUNTS:
        check_both(dense_case(Product(rows, 300, 35)))
    check_both(laid_out(dense_case(Product(3, 300, 35)), "dense"))


@pytest.mark.parametrize("form", [FORMS["w8a8"][0], *FORMS["w4a8"]], ids=str)
def test_packed_products(check_both, form):
    for rows in ROW_COUNTS:
        check_both(moe_case(form, Routed(rows, 1, 1, 300, 19)))
    check_both(linear_case(form, Product(3, 300, 19)))
    check_both(block_case(form))


@pytest.mark.parametrize("rows", [1, 7])
def test_extreme_sums_that_wrap_before_they_are_corrected(check_both, rows):
    depth = 130_944  # the most that is summed in 32 bits
    case = with_values(dense_case(Product(rows, depth, 16), bias_dtype=None), scale_a=1, scale_b=1)
    for a, b in itertools.product([-128, 127], repeat=2):
        assert (check_both(with_values(case, a=a, b=b)) == np.float32(depth * a * b)).all()
