"""quantized_linear and its gradient against the oracle, and QuantizedLinear."""

import copy
import pickle
import re
from dataclasses import replace

import numpy as np
import pytest

from tests.ops.quant_gemm import oracle
from tests.ops.quant_gemm.cases import FORMS, PRODUCTS, Product, linear_case, with_values
from tests.ops.quant_gemm.checkpoints import Experts, on_device
from tests.ops.quant_gemm.test_layers import arrays_of, assert_near, float_linear, load
from tests.oracle.arrays import FLOATS, LAYOUTS, Array, random_array
from tests.oracle.comparison import check

W4A16 = FORMS["w4a16"][0]
each_scheme = pytest.mark.parametrize("scheme", FORMS)


@pytest.mark.unsampled
def test_an_ordinary_call(driver):
    check(driver, linear_case(W4A16, Product(6, 272, 40), leading=(2, 3)))


@each_scheme
def test_forms_and_shapes(eager, scheme):
    for index, problem in enumerate(PRODUCTS):
        form = FORMS[scheme][index % len(FORMS[scheme])]
        check(eager, linear_case(form, problem, FLOATS[index % 3], [*FLOATS, None][index % 4]))


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 1, 3)])
def test_any_leading_axes(eager, leading):
    check(eager, linear_case(W4A16, dtype="float16", leading=leading))


def test_strides_and_alignment(eager):
    for layout in LAYOUTS:
        check(eager, linear_case(W4A16, Product(6, 136, 24), "bfloat16", leading=(2, 3)).laid_out(layout))
    case = linear_case(W4A16, dtype="float16")
    check(eager, replace(case, grads=(Array(np.ones(case.grads[0].shape), "float16", "broadcast"),)))


@each_scheme
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_that_is_not_finite_spoils_only_itself(c_abi, scheme, poison):
    case = linear_case(FORMS[scheme][0], dtype="bfloat16")
    x = case.tensors["x"].values.copy()
    x[1, -1], x[3] = poison, 0
    check(c_abi, with_values(case, x=x))


def test_fp8_does_not_overflow_before_it_is_scaled(eager_framework):
    codes, scale = np.full((1, 1, 16), 0x7E, np.int8), np.full((1, 1, 1), 1 / 448, np.float32)
    weight = eager_framework.api.pack_experts(
        *(on_device(eager_framework, each) for each in (codes, scale)), bits=8, format="fp8"
    )
    y = eager_framework.api.quantized_linear(eager_framework.tensor(Array(np.ones((1, 16)), "float16")), weight)
    assert eager_framework.to_numpy(y).item() == 16


def test_a_bias_that_wants_a_gradient_gets_it(framework):
    case = linear_case(W4A16)
    weight = case.options["weight"].packed_by(framework)
    step = framework.prepare(
        lambda x, bias: framework.api.quantized_linear(x, weight, bias), case.tensors, case.grads, ("bias",)
    )
    assert_near(step().grads["bias"].values, case.grads[0].values.sum(0))


def matrix_of(driver, layer):
    """[out, in], which is the gradient for the identity."""
    x = driver.tensor(Array(np.zeros((layer.out_features, layer.in_features))), requires_grad=True)
    return driver.to_numpy(driver.grad([layer(x)], [x], [driver.tensor(Array(np.eye(layer.out_features)))])[0])


@each_scheme
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.sampled(2)
def test_from_float_rounds_to_nearest_and_clips_nothing(eager_framework, scheme, dtype):
    weight = np.random.default_rng(0).standard_normal((37, 80)) / 64
    weight[5], weight[6] = 0, np.abs(weight[6])
    weight = Array.of(weight, dtype)
    stock = float_linear(eager_framework, Array(weight.values), None).to(dtype=getattr(eager_framework.library, dtype))
    got = matrix_of(eager_framework, eager_framework.api.nn.QuantizedLinear.from_float(stock, scheme, group_size=32))
    slack = 1 + {"float32": 1e-4, "float16": 2e-3, "bfloat16": 2**-7}[dtype]  # a scale is rounded up
    for columns in [np.s_[:, at : at + 32] for at in (0, 32, 64)] if scheme.startswith("w4") else [np.s_[:]]:
        want = weight.values[columns]
        largest = np.abs(want).max(1, keepdims=True)
        steps = {"w8a8": largest / 127, "fp8": np.maximum(np.abs(want) / 8, largest / 2**16)}.get(scheme, largest / 7)
        assert (np.abs(got[columns] - want) <= steps / 2 * slack).all()


def test_weights_on_the_grid_are_kept_exactly_in_parts_of_any_size(eager_framework, monkeypatch):
    monkeypatch.setattr("lightop._ops.quant_gemm.checkpoints.rounding._FEWEST_ELEMENTS", 1)
    rng = np.random.default_rng(0)
    nibbles, floats = (
        rng.integers(-8, 8, (50, 128)),
        oracle.nearest_fp8(rng.normal(0, 2.0 ** rng.integers(-9, 8, (50, 128)))),
    )
    nibbles[:, 0], floats[:, 0] = -8, 448
    for scheme, values in [("w4a16", nibbles), ("fp8", floats)]:
        weight = values * rng.choice([-0.5, 0.25], (50, 1))
        layer = eager_framework.api.nn.QuantizedLinear.from_float(
            float_linear(eager_framework, Array(weight), None), scheme
        )
        np.testing.assert_array_equal(matrix_of(eager_framework, layer), weight)


def test_the_layer(framework):
    rng, experts = np.random.default_rng(1), Experts.random((1, 20, 96), 4, 32, asymmetric=True, shuffled=True)
    x, bias, incoming = (random_array(rng, shape) for shape in [(2, 3, 96), (20,), (2, 3, 20)])
    layer = framework.api.nn.QuantizedLinear(experts.packed(framework, "gptq"), framework.tensor(bias))
    result = framework.prepare(lambda layer, x: layer(x), {"x": x}, (incoming,), ("x",), layer)()
    assert_near(result.outputs[0].values, x.values @ experts.dequantized()[0].T + bias.values)
    assert_near(result.grads["x"].values, incoming.values @ experts.dequantized()[0])


@pytest.mark.parametrize("scheme", ["w4a8", "fp8"])
def test_states_copies_and_casts(eager_framework, scheme):
    api, Sequential = eager_framework.api, eager_framework.library.nn.Sequential
    full = Sequential(api.nn.QuantizedLinear.from_float(float_linear(eager_framework), scheme, group_size=32))
    options = {"bits": 8, "fp8": True} if scheme == "fp8" else {"bits": 4, "group_size": 32}
    empty = Sequential(
        api.nn.QuantizedLinear(api.ExpertWeights.empty(1, 64, 64, **options), eager_framework.library.zeros([64]), 8)
    )
    x, pickled = eager_framework.tensor(random_array(np.random.default_rng(0), (3, 64))), pickle.dumps(full)
    assert not re.search(rb"lightop[\w.]*\._", pickled), "a pickle must name nothing private"
    for other in (
        load(eager_framework, eager_framework.place(empty), arrays_of(full)),
        pickle.loads(pickled),
        copy.deepcopy(full).half(),
    ):
        assert repr(other) == repr(full)
        np.testing.assert_array_equal(*(eager_framework.to_numpy(each(x)) for each in (other, full)))


def test_an_int8_layer_refuses_an_fp8_state(eager_framework):
    stock, make = float_linear(eager_framework), eager_framework.api.nn.QuantizedLinear.from_float
    with pytest.raises(ValueError, match="must have this layer's fp8=False, got fp8=True"):
        load(eager_framework, make(stock, "w8a8"), arrays_of(make(stock, "fp8")))


def test_wrong_arguments(eager_framework):
    api, layer, empty = (
        eager_framework.api,
        eager_framework.api.nn.QuantizedLinear,
        eager_framework.api.ExpertWeights.empty,
    )
    stock, x = float_linear(eager_framework), eager_framework.library.ones([2, 6])
    one, wide, fp8 = empty(1, 4, 6, bits=4), empty(1, 12, 6, bits=8), empty(1, 6, 6, bits=8, fp8=True)
    ids, spoiled = (
        eager_framework.library.zeros([2, 1], dtype=eager_framework.library.int32),
        Array(np.array([[1, np.inf]])),
    )
    nan, scale = (
        on_device(eager_framework, np.full((1, 1, 1), -1, np.int8)),
        on_device(eager_framework, np.ones((1, 1), np.float32)),
    )
    for error, message, make in [
        (ValueError, "x must have shape [..., 6], got [6, 2]", lambda: api.quantized_linear(x.T, one)),
        (ValueError, "bias must have shape [4], got [6]", lambda: api.quantized_linear(x, one, x[0])),
        (ValueError, "bias must have shape [4], got [6]", lambda: layer(one, x[0])),
        (TypeError, "x must be a tensor, got list", lambda: layer(one)([1.0])),
        (TypeError, "weight must be the ExpertWeights", lambda: api.quantized_linear(x, x)),
        (ValueError, "weight must pack one expert, got 2", lambda: layer(empty(2, 4, 6, bits=4))),
        (
            ValueError,
            "activation_bits must be 8 for 8-bit weights",
            lambda: api.quantized_linear(x, fp8, activation_bits=16),
        ),
        (
            ValueError,
            "scheme must be one of w8a8, w4a16, w4a8, fp8, got 'int4'",
            lambda: layer.from_float(stock, "int4"),
        ),
        (ValueError, "group_size must be 32, 64 or a multiple of 128", lambda: layer.from_float(stock, group_size=48)),
        (TypeError, "linear must be a Linear layer, got QuantizedLinear", lambda: layer.from_float(layer(one))),
        (
            ValueError,
            "the weight must be finite",
            lambda: layer.from_float(float_linear(eager_framework, spoiled, None)),
        ),
        (ValueError, "weight must be finite, got nan", lambda: api.pack_experts(nan, scale, bits=8, format="fp8")),
        (ValueError, "bits must be 8 for FP8 weights, got 4", lambda: empty(1, 4, 6, bits=4, fp8=True)),
        (ValueError, "moe_gemm_fp8: experts must be FP8", lambda: api.moe_gemm_fp8(x, wide, ids)),
        (
            ValueError,
            "moe_gemm_w8a8: experts must not be FP8",
            lambda: api.moe_gemm_w8a8(x, 1.0, fp8, ids, out_dtype=x.dtype),
        ),
        (ValueError, "w1 and w2 must both be FP8, or neither", lambda: api.fused_experts(x, wide, fp8, x[:, :1], ids)),
    ]:
        with pytest.raises(error, match=re.escape(message)):
            make()


def test_a_layers_bias_can_be_trained(pytorch):
    torch = pytorch.library
    layer = pytorch.api.nn.QuantizedLinear.from_float(pytorch.place(torch.nn.Linear(128, 8)))
    layer.bias.requires_grad_()
    layer(torch.randn(3, 128, device=layer.bias.device)).sum().backward()
    assert layer.bias.grad.tolist() == [3] * 8
