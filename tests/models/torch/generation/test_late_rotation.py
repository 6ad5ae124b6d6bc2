"""Whatever comes between a rotary embedding and the cache's write, holding the embedding back changes no result."""

import types

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

import lightop.torch as ops
from lightop.torch._kit import EMBEDDER, KIT
from lightop.torch.generation.late_rotation import LateRotation


def step(between, rotation=None):
    """`between(q, y_q, y_k, v)` gives the keys and the values to write."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, cos, sin = (torch.randn(shape, generator=generator) for shape in [(2, 1, 2, 8)] * 3 + [(2, 1, 8)] * 2)
    buffers, slot = (
        types.SimpleNamespace(keys=torch.zeros(2, 2, 3, 8), values=torch.zeros(2, 2, 3, 8)),
        torch.tensor([1]),
    )
    y_q, y_k = KIT.embedded(ops.rope, q, k, cos, sin, layout="BSHD", interleaved=False)
    keys, values = between(q, y_q, y_k.transpose(1, 2), v.transpose(1, 2))
    if rotation is None:
        buffers.keys[:, :, 1:2], buffers.values[:, :, 1:2] = keys, values
    else:
        rotation.append(keys, values, buffers, slot)
    return y_q, y_k, buffers.keys, buffers.values


def after_writing_to_q(q, y_q, y_k, v):
    q.zero_()
    return y_k, v


def after_another_embedding(q, y_q, y_k, v):
    return y_k, KIT.embedded(ops.rope, v, None, q[:, :, 0], q[:, :, 1], layout="BHSD")[0]


BETWEEN = {
    "nothing": (lambda q, y_q, y_k, v: (y_k, v), True),
    "other_work": (lambda q, y_q, y_k, v: (y_k, 2 * v), True),
    "a_read": (lambda q, y_q, y_k, v: (2 * y_k, v), False),
    "a_read_in_a_list": (lambda q, y_q, y_k, v: (y_k, torch.cat([y_q]).view_as(v)), False),
    "a_write": (after_writing_to_q, False),
    "another_embedding": (after_another_embedding, False),
    "keys_as_values": (lambda q, y_q, y_k, v: (y_k, y_k), False),
    "queries_as_keys": (lambda q, y_q, y_k, v: (y_q.transpose(1, 2), v), False),
    "other_keys": (lambda q, y_q, y_k, v: (v, v), False),
    "moved_axes": (lambda q, y_q, y_k, v: (y_k.transpose(0, 1), v), False),
}


@pytest.mark.cpu
@pytest.mark.parametrize(("between", "is_joined"), BETWEEN.values(), ids=BETWEEN)
def test_the_results_are_those_of_the_ops_in_order(device, between, is_joined):
    rotation = LateRotation()
    for _ in range(2):
        with rotation.step():
            got = step(between, rotation)
        torch.testing.assert_close(got, step(between), rtol=0, atol=0)
        assert rotation.alone == (set() if is_joined else {1})


@pytest.mark.cpu
def test_a_step_that_fails_leaves_nothing_behind(device):
    rotation = LateRotation()
    with pytest.raises(ZeroDivisionError), rotation.step():
        step(lambda *tensors: 1 / 0, rotation)
    assert _get_current_dispatch_mode() is None
    assert EMBEDDER.get() is None
