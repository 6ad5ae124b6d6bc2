"""Attention in Paddle programs whose extents are unknown until they run."""

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import lightop.paddle as ops
from lightop._ops.attention import ops as _attention


@pytest.mark.usefixtures("seeded_paddle_on_cpu")
@pytest.mark.parametrize("composed", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_one_program_serves_every_length(monkeypatch, packed, composed):
    def attend(x, relative_bias):
        options = {"layout": "BSHD", "relative_bias": relative_bias, "causal": True, "p": 0.1, "seed": 3}
        return ops.fused_self_attention(x, 2, **options) if packed else ops.attention(x, x, x, **options)

    if composed:
        monkeypatch.setattr(_attention, "_ask_teller", lambda *problem: False)
    trailing = [48] if packed else [2, 8]
    program = paddle.jit.to_static(attend, [InputSpec([None, None, *trailing]), InputSpec([2, None])], full_graph=True)
    for batch, length in [(3, 5), (1, 11)]:
        inputs = [paddle.randn([batch, length, *trailing]), paddle.randn([2, 2 * length - 1])]
        for tensor in inputs:
            tensor.stop_gradient = False
        got, want = ((y, *paddle.grad((y * y).sum(), inputs)) for y in (program(*inputs), attend(*inputs)))
        for own, eager in zip(got, want, strict=True):
            np.testing.assert_array_equal(own.numpy(), eager.numpy())
