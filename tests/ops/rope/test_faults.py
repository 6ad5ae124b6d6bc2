"""Known values of the rotary embeddings, what they refuse, and the faults that can touch them."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.ops import SPECS
from tests.ops.rope.cases import Shape
from tests.oracle.arrays import Array
from tests.oracle.comparison import assert_matches, check, expected

each_form = pytest.mark.parametrize("name", ["rope", "rmsnorm_rope"])


def of_one_head(name, head, cos, sin, dtype="float32", **others):
    vectors = {key: Array.of(others.pop(key), dtype) for key in ("q_weight",) if key in others}
    tensors = {"q": Array.of([[[head]]], dtype), "cos": Array.of([cos]), "sin": Array.of([sin])}
    return SPECS[name].case_with(tensors | vectors, **others)


@pytest.mark.parametrize(("interleaved", "want"), [(False, [-29, -78, 36, 88, 5]), (True, [-19, 22, -114, 128, 5])])
def test_each_column_has_its_own_factors_and_the_rest_pass_through(eager, interleaved, want):
    case = of_one_head("rope", [1, 2, 3, 4, 5], [1, 1, 2, 2], [10, 20, 30, 40], interleaved=interleaved)
    assert eager.run(case).outputs[0].values.ravel().tolist() == want


def test_an_angle_is_not_rounded_to_the_heads_dtype(eager):
    case = of_one_head("rope", [1, 0], [math.cos(257)] * 2, [math.sin(257)] * 2, "bfloat16", out_dtype="float32")
    np.testing.assert_allclose(eager.run(case).outputs[0].values.ravel(), [0.8193, -0.5734], atol=1e-4)


def test_gemmas_one_is_added_to_the_weight(eager):
    case = of_one_head("rmsnorm_rope", [3, 4], [1, 1], [0, 0], q_weight=[0, 0], weight_offset=1.0)
    np.testing.assert_allclose(eager.run(case).outputs[0].values.ravel(), [0.8485, 1.1314], atol=1e-4)


@pytest.mark.parametrize("depth", [6, 48])
def test_float16_squares_do_not_overflow_and_idle_lanes_are_not_counted(eager, depth):
    case = of_one_head("rmsnorm_rope", [300] * depth, [1] * depth, [0] * depth, "float16")
    assert (eager.run(case).outputs[0].values == 1).all()


@each_form
def test_a_table_may_serve_every_position(eager, name):
    case = SPECS[name].case(Shape(2, 3, 2, 1, 16, 16, "BS"), "bfloat16")
    cos, sin = (case.tensors[table] for table in ("cos", "sin"))
    check(
        eager, case.with_tensors(cos=replace(cos, values=cos.values[:, :1]), sin=replace(sin, values=sin.values[0, 0]))
    )


@each_form
def test_tables_that_are_learned_get_their_gradients(framework, name):
    case = SPECS[name].case(Shape(2, 3, 2, 1, 10, 8, "1S"), interleaved=name == "rope")
    case = replace(case, wanted=(*case.wanted, "cos", "sin"))
    assert_matches(framework.run(case), expected(case))


BAD_SHAPES = [
    ({"cos": (5, 7), "sin": (5, 7)}, "the last axis of cos and sin must have an even extent, got 7"),
    ({"cos": (5, 34), "sin": (5, 34)}, "cos and sin must be no wider than a head, 32, got 34"),
    ({"cos": (4, 32)}, r"cos must broadcast to \[2, 5, 32\], got \[4, 32\]"),
    ({"sin": (3, 5, 32)}, r"sin must broadcast to \[2, 5, 32\], got \[3, 5, 32\]"),
    ({"sin": (2, 1, 5, 32)}, r"sin must broadcast to \[2, 5, 32\], got \[2, 1, 5, 32\]"),
    ({"sin": (2, 5, 16)}, r"sin must have shape \[\.\.\., 32\], got \[2, 5, 16\]"),
    ({"k": (2, 4, 2, 32)}, r"k must have shape \[2, 5, k_heads, 32\], got \[2, 4, 2, 32\]"),
    ({"q": (5, 4, 32)}, r"q must have shape \[batch, positions, heads, depth\], got \[5, 4, 32\]"),
]


@pytest.mark.parametrize(("shapes", "message"), BAD_SHAPES)
@pytest.mark.parametrize("wanted", [(), ("cos",)])
def test_shapes_that_do_not_fit_are_refused(eager, shapes, message, wanted):
    case = SPECS["rope"].case().with_tensors(**{name: Array(np.ones(shape)) for name, shape in shapes.items()})
    with pytest.raises(ValueError, match=rf"lightop\.rope_bshd: {message}"):
        eager.run(replace(case, wanted=wanted, grads=()))


def test_a_weight_for_an_absent_k_is_refused(eager):
    whole = SPECS["rmsnorm_rope"].case()
    case = SPECS["rmsnorm_rope"].case(without=("k",)).with_tensors(k_weight=whole.tensors["k_weight"])
    with pytest.raises(ValueError, match="k_weight must be absent without k"):
        eager.run(case)
