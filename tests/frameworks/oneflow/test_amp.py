"""`enable_amp` casts only on a GPU. Here `in_16_bits` stands for a listed op, with the casts that it would get."""

import numpy as np
import oneflow as flow
import pytest

import lightop.oneflow as ops

X = np.random.default_rng(0).standard_normal((8, 8), np.float32)
SPACING = 2**-10  # of float16


def in_16_bits(x):
    return x.to(flow.float16).transpose(0, 1).to(flow.float32)


class Block(flow.nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.x, self.weight, self.bias = (flow.nn.Parameter(flow.tensor(values)) for values in (X, X[0], X[1]))

    def forward(self):
        return self.body(self.x, self.weight, self.bias)


class Step(flow.nn.Graph):
    def __init__(self, body, amp):
        super().__init__()
        self.block = Block(body)
        self.add_optimizer(flow.optim.SGD(self.block.to(flow.nn.Module).parameters(), lr=1.0))
        self.config.enable_amp(amp)

    def build(self):
        y = self.block()
        y.sin().sum().backward()
        return y


def run(body, amp):
    """The result and the parameters after a step, and the type of each op that lightop's read from or write to."""
    graph = Step(body, amp)
    values = [graph().numpy(), *(p.numpy() for p in graph.block.to(flow.nn.Module).parameters())]
    job = graph._full_graph_proto
    types = {op.name: op.user_conf.op_type_name for op in job.net.op}
    edges = [
        (types[blob.split("/")[0]], types[op.name])
        for op in job.net.op
        for blobs in op.user_conf.input.values()
        for blob in blobs.s
    ]
    return np.vstack(values), [edge for edge in edges if "cast" in edge and "lightop" in "".join(edge)]


def norm_then_gelu(x, weight, bias):
    return in_16_bits(ops.bias_gelu(in_16_bits(ops.layernorm(in_16_bits(x), weight, bias)), bias))


def norm_of_wide_rows(x, weight, bias):
    return in_16_bits(ops.layernorm(x, weight, bias))


def softmax_that_backward_reads(x, weight, bias):
    return in_16_bits(ops.softmax(in_16_bits(x * weight + bias)))


def norm_that_is_also_read_wide(x, weight, bias):
    y = ops.layernorm(in_16_bits(x), weight, bias)
    return in_16_bits(y) * y


def attention_of_mixed_operands(x, weight, bias):
    q, k = (each.reshape(1, 8, 1, 8) for each in (x * weight, x + bias))
    v = x.reshape(1, 8, 1, 8).to(flow.float16).to(flow.float32)
    return ops.attention(q, k, v, layout="BSHD").reshape(8, 8)


@pytest.mark.parametrize("body", [norm_then_gelu, norm_of_wide_rows])
def test_casts_around_an_op_are_dropped_and_change_nothing(body):
    (expected, casts), (got, casts_left) = run(body, amp=False), run(body, amp=True)
    assert len(casts) >= 2
    assert casts_left == []
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    ("body", "expected_casts"),
    [(softmax_that_backward_reads, []), (norm_that_is_also_read_wide, [("lightop_layernorm", "cast")])],
)
def test_a_result_follows_its_narrow_input(body, expected_casts):
    (expected, _), (got, casts) = run(body, amp=False), run(body, amp=True)
    assert casts == expected_casts
    np.testing.assert_allclose(got, expected, rtol=0, atol=4 * SPACING * np.abs(expected).max())


def test_an_op_that_needs_one_dtype_keeps_its_casts():
    (expected, _), (got, casts_left) = (run(attention_of_mixed_operands, amp) for amp in (False, True))
    assert ("cast", "lightop_attention_bshd") in casts_left
    np.testing.assert_array_equal(got, expected)
