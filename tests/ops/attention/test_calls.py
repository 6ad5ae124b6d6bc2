"""Attention's functions: bad input, and the composition that a GPU runs where fusing does not pay."""

from dataclasses import replace

import numpy as np
import pytest

from lightop._core import abi
from lightop._core.backend import constant_in_graphs
from lightop._ops import OPS
from lightop._ops.attention import ops as attention_ops
from tests.ops.attention.cases import LAYOUTS, case
from tests.oracle.arrays import Array
from tests.oracle.comparison import check

EVERYTHING = {"bias": "1HQK", "relative": True, "mask": "B11K", "p": 0.2}
GOOD = case((2, 4, 5, 6, 8), "float32", kv_heads=2, **EVERYTHING)
PACKED = case((2, 4, 5, 5, 8), "float32", packed=True)


def zeros(*shape, dtype="float32"):
    return Array(np.zeros(shape), dtype)


BAD_TENSORS = [
    ({"q": zeros(2, 5, 32)}, ValueError, "q must have"),
    ({"k": zeros(1, 6, 2, 8)}, ValueError, "k must have"),
    ({"k": zeros(2, 6, 2, 7)}, ValueError, "k must have"),
    ({"v": zeros(2, 7, 2, 8)}, ValueError, "v must have"),
    ({"v": zeros(2, 6, 1, 8)}, ValueError, "v must have"),
    ({"k": zeros(2, 6, 3, 8), "v": zeros(2, 6, 3, 8)}, ValueError, "heads of k and v must divide the 4 of q, got 3"),
    ({"k": zeros(2, 6, 0, 8), "v": zeros(2, 6, 0, 8)}, ValueError, "heads of k and v must divide the 4 of q, got 0"),
    ({"k": zeros(2, 6, 2, 8, dtype="float16")}, TypeError, "k must"),
    ({"q": zeros(2, 5, 4, 8, dtype="int32")}, TypeError, "q must"),
    ({"bias": zeros(2, 5, 6)}, ValueError, "bias must broadcast"),
    ({"bias": zeros(1, 2, 4, 5, 6)}, ValueError, "bias must broadcast"),
    ({"masked_out": zeros(2, 6, dtype="bool")}, ValueError, "masked_out must broadcast"),
    ({"masked_out": zeros(6)}, TypeError, "masked_out must"),
    ({"relative_bias": zeros(4, 11)}, ValueError, "relative_bias must have"),
    ({"relative_bias": zeros(1, 10)}, ValueError, "relative_bias must have"),
    ({"sinks": zeros(2)}, ValueError, "sinks must have"),
    ({"key_lengths": zeros(1, dtype="int32")}, ValueError, "key_lengths must have"),
    ({"key_lengths": zeros(2, dtype="int64")}, TypeError, "key_lengths must"),
]
BAD_NUMBERS = [({"p": 1.5}, "p must"), ({"p": -0.1, "training": False}, "p must"), ({"scale": np.inf}, "scale must")]


@pytest.fixture
def compositions(monkeypatch):
    """Given a driver, makes the teller decline every call. Returns a list with an item for each composed one."""

    def decline(driver):
        module, seen = attention_ops, []
        is_composable = module._is_composable
        monkeypatch.setattr(module, "_ask_teller", lambda *problem: False)
        monkeypatch.setattr(module, "_is_composable", constant_in_graphs(lambda *call: note(*call)))

        def note(*call):
            verdict = is_composable(*call)
            seen.extend([call] * verdict)
            return verdict

        return seen

    return decline


def assert_refuses_bad_calls(driver):
    for tensors, error, message in BAD_TENSORS:
        with pytest.raises(error, match=message):
            driver.run(replace(GOOD.with_tensors(**tensors), wanted=()))
    for options, message in BAD_NUMBERS:
        with pytest.raises(ValueError, match=f"attention[a-z_]*: {message}"):
            driver.run(GOOD.with_options(**options))


def test_bad_tensors_and_numbers(eager):
    assert_refuses_bad_calls(eager)


def test_the_composition_refuses_the_same(eager_framework, compositions):
    compositions(eager_framework)
    assert_refuses_bad_calls(eager_framework)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (GOOD.with_options(layout="BDHS"), ValueError, "attention: layout must be one of BSHD, SBHD, BHSD, got 'BDHS'"),
        (GOOD.with_options(p=None), TypeError, "attention: p must be a number"),
        (GOOD.with_options(window=0), ValueError, "attention: window must be at least 1, got 0"),
        (GOOD.with_options(softcap=0.0), ValueError, "attention: softcap must be positive and finite, got 0.0"),
        (PACKED.with_options(layout="BHSD"), ValueError, "layout must be one of BSHD, SBHD, got 'BHSD'"),
        (PACKED.with_options(num_heads=0), ValueError, "num_heads must be at least 1, got 0"),
        (PACKED.with_options(num_heads=3), ValueError, r"multiple of 3 \* num_heads, 9, got 96"),
        (PACKED.with_tensors(qkv=zeros(2, 5, 4, 24)), ValueError, "qkv must have 3 axes, got 4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options(eager_framework, call, error, message):
    with pytest.raises(error, match=message):
        eager_framework.run(call)


def test_a_packed_head_must_have_three_parts(c_abi):
    with pytest.raises(ValueError, match="each head of qkv must hold 3 equal parts, got 8"):
        c_abi.call(OPS["self_attention_bshd"], {"qkv": zeros(2, 5, 4, 8)}, {"p": 0.0})


@pytest.mark.parametrize(
    "call",
    [
        case((2, 4, 5, 9, 8), "float32", kv_heads=2, layout=LAYOUTS[0], **EVERYTHING),
        case((2, 3, 9, 5, 8), "float32", kv_heads=1, layout=LAYOUTS[1], relative=True, causal=True, scale=1.0),
        case((2, 2, 7, 7, 136), "bfloat16", packed=True, layout="SBHD", bias_dtype="float32", **EVERYTHING),
        case((1, 2, 1, 1, 130), "float16", layout=LAYOUTS[2], relative=True, bias="K"),
        case((3, 4, 5, 9, 8), "float32", kv_heads=2, value_depth=3, key_lengths=[9, 0, 4], window=3, **EVERYTHING),
        case((2, 2, 6, 4, 8), "float32", causal=True, softcap=0.5, sinks=True, **EVERYTHING),
        case((2, 3, 5, 5, 4), "float32", packed=True, by_head=False, causal=True),
    ],
    ids=["grouped", "causal", "packed", "one key", "lengths", "cap and sinks", "joined"],
)
def test_the_composition(framework, compositions, call):
    seen = compositions(framework)
    check(framework, call)
    assert seen


@pytest.mark.parametrize("layout", ["misaligned", "packed_slice", "transposed"])
def test_the_composition_takes_any_strides(eager_framework, compositions, layout):
    seen = compositions(eager_framework)
    tensors = {name: array.laid_out(layout) for name, array in GOOD.tensors.items()}
    check(eager_framework, replace(GOOD, tensors=tensors, grads=(GOOD.grads[0].laid_out(layout),)))
    assert seen


def test_empty_tensors_are_not_composed(eager_framework, compositions):
    seen = compositions(eager_framework)
    check(eager_framework, case((2, 2, 5, 0, 8), "float32", **EVERYTHING))
    assert not seen


def test_the_function_asks_the_teller_a_valid_question(eager_framework, monkeypatch):
    """The op runs if the teller cannot answer, so no result would show a bad one."""
    module, tell = attention_ops, abi.tell
    verdicts = []
    monkeypatch.setattr(abi, "tell", lambda *question: verdicts.append(tell(*question)) or verdicts[-1])
    module._ask_teller.cache_clear()
    for call in (GOOD, PACKED, case((1, 1, 2, 2, 128), packed=True), case((1, 1, 2, 2, 129))):
        eager_framework.run(call)
    on_cpu = eager_framework.device == "cpu"
    assert [verdict.supported for verdict in verdicts] == [True] * 4
    assert [verdict.profitable for verdict in verdicts] == [on_cpu, on_cpu, on_cpu or not abi.is_hip(), on_cpu]


def test_the_unfused_form_rounds_a_narrow_bias_gradient_once(eager_framework, compositions):
    composed = compositions(eager_framework)
    check(eager_framework, case((1, 2, 9, 5, 32), "float32", bias="1HQK", bias_dtype="float16", sinks=True))
    assert composed
