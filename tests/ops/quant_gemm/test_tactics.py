"""Shapes that reach every path of the quantised kernels. On a GPU, each runs with every tactic that it offers."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from lightop._tools.tune.convolution import last_trial, on_trial
from tests.ops.quant_gemm.cases import (
    FORMS,
    LARGE_PRODUCTS,
    LARGE_ROUTED,
    LARGE_ROW_SHAPES,
    Form,
    Product,
    Routed,
    block_case,
    dense_case,
    linear_case,
    moe_case,
    quantize_case,
    with_values,
)
from tests.ops.quant_gemm.weights import Kind
from tests.oracle.arrays import FLOATS
from tests.oracle.comparison import assert_matches, check, expected

each_op = pytest.mark.parametrize("make_case", [moe_case, block_case], ids=["gemm", "block"])
each_width = pytest.mark.parametrize("forms", FORMS.values(), ids=FORMS)


def check_every_tactic(driver, case):
    if driver.device == "cpu":  # test_vnni.py tries its two
        check(driver, case)
        return
    # Forward, only Hopper's FP8 product may err more than the CPU, and the emulator leaves that out.
    answers = expected(case, device="cpu" if driver.device == "emulated" and not case.wanted else driver.device)
    shapes = {name: array.shape for name, array in case.tensors.items()}
    with on_trial(""):
        accepted = driver.run(case)
    key, tactics = last_trial()
    assert key.startswith("quant_gemm")
    assert_matches(accepted, answers, f"{tactics[0]} with {shapes} and {case.options}")
    for tactic in tactics[1:]:
        with on_trial(tactic):
            result = driver.run(case)
        pairs = zip(result.named().values(), accepted.named().values(), strict=True)
        if not all(np.array_equal(own.values, other.values) for own, other in pairs):  # much quicker than the bounds
            assert_matches(result, answers, f"{tactic} with {shapes} and {case.options}")


def large(shapes, driver):
    return shapes["cuda" if driver.device == "cuda" else "cpu"]


def test_small_dense_shapes(gpu_c_abi):
    for problem, dtype in zip([Product(3, 144, 20), Product(70, 272, 130), Product(130, 33, 9)], FLOATS, strict=True):
        check_every_tactic(gpu_c_abi, dense_case(problem, dtype))


@each_op
@each_width
def test_every_form(gpu_c_abi, make_case, forms):
    """One expert has more rows than the smaller tiles, and another few."""
    ids = np.where(np.arange(72) % 18 == 0, 2, 0).reshape(36, 2)
    dtypes = FLOATS if gpu_c_abi.device == "cuda" else [None]
    for index, (form, dtype) in enumerate(itertools.product(forms, dtypes)):
        case = make_case(form, Routed(36, 2, 3, 272, 40), dtype or FLOATS[index % 3])
        check_every_tactic(gpu_c_abi, with_values(case, topk_ids=ids))


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_short_groups_whose_scales_have_the_rows_dtype(gpu_c_abi, dtype, has_zeros):
    """Hopper's widest tile has a loop for each such form."""
    case = moe_case(Form(16, Kind(4, 32, has_zeros, False, dtype)), Routed(70, 1, 1, 400, 24), dtype)
    check_every_tactic(gpu_c_abi, case)


@each_width
def test_every_form_of_a_linear_layer(gpu_c_abi, forms):
    """Its last step is short, and its rows are read in place where their form allows."""
    for index, form in enumerate(forms):
        case = linear_case(form, Product(70, 272, 40), FLOATS[1 + index % 2])
        check_every_tactic(gpu_c_abi, replace(case, wanted=()))


@pytest.mark.cuda
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("group", [0, 32, 64, 128])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_many_rows_whose_scales_have_their_dtype(gpu_c_abi, dtype, group, has_zeros):
    """Hopper's widest band then scales the weights. The last band is wide, or narrow."""
    for problem in Product(140, 272, 40), Product(300, 1040, 136):
        case = linear_case(Form(16, Kind(4, group, has_zeros, False, dtype)), problem, dtype)
        check_every_tactic(gpu_c_abi, replace(case, wanted=()))


@each_width
def test_a_few_tiles_more_than_the_device_has_multiprocessors(gpu_c_abi, forms):
    """On Hopper a second launch then takes the last columns, with tiles of its own."""
    columns = 134 if gpu_c_abi.device == "cuda" else 9
    case = linear_case(forms[0], Product(100, 2048, 128 * columns - 24), "bfloat16")
    check_every_tactic(gpu_c_abi, replace(case, wanted=()))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_tactic_of_a_gradient(gpu_c_abi, dtype):
    """Forward must have each of backward's tactics, which it does in int8."""
    check_every_tactic(gpu_c_abi, linear_case(FORMS["w8a8"][0], Product(140, 136, 72), dtype))


@each_width
def test_large_linear_layers(device_kernels, forms):
    """The forms take the shapes in turn."""
    problems = large(LARGE_PRODUCTS, device_kernels)
    for index, problem in enumerate(problems if forms is FORMS["w4a16"] else problems[1::3]):
        check(device_kernels, linear_case(forms[index % len(forms)], problem, FLOATS[-index % 3]))


def test_large_rows(device_kernels):
    for shape, dtype in itertools.product(large(LARGE_ROW_SHAPES, device_kernels), FLOATS):
        check(device_kernels, quantize_case(shape, dtype))


@pytest.mark.parametrize("half", range(2))
def test_large_dense_shapes(device_kernels, half):
    for index, problem in enumerate(large(LARGE_PRODUCTS, device_kernels)[half::2]):
        check_every_tactic(device_kernels, dense_case(problem, FLOATS[(half - index) % 3]))


@each_op
@pytest.mark.parametrize("width", FORMS)
def test_large_routed_shapes(device_kernels, make_case, width):
    """The block and the plain product take the forms and dtypes in different turns."""
    turn = list(FORMS).index(width) + 4 * (make_case is block_case)
    for index, problem in enumerate(large(LARGE_ROUTED, device_kernels), turn):
        form, dtype = FORMS[width][index % len(FORMS[width])], FLOATS[-index // 2 % 3]
        if make_case is block_case:
            case = block_case(form, problem._replace(channels=-(-problem.channels // 2)), dtype)
        else:
            case = moe_case(form, problem, dtype, own_rows=index % 3 == 0)
        check_every_tactic(device_kernels, case)


@pytest.mark.parametrize("form", [forms[0] for forms in FORMS.values()], ids=FORMS)
def test_many_tokens_on_the_last_expert(device_kernels, form):
    case = moe_case(form, Routed(300, 2, 5, 144, 130), "bfloat16")
    check_every_tactic(device_kernels, with_values(case, topk_ids=4))
