"""OneFlow's views of a detached slice read the wrong memory. Such inputs and gradients must still give right values."""

import numpy as np
import oneflow as flow
import pytest

import lightop.oneflow as ops
from lightop._ops.attention import ops as _attention
from lightop.oneflow._backend.views import viewable


def einsum(equation):
    return lambda *operands: ops.einsum(equation, *operands)


def composed_attention(q, k, v, relative_bias):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_attention, "fusing_pays", lambda *arguments: False)
        return ops.attention(q, k, v, layout="BSHD", relative_bias=relative_bias)


def norm_over_two_axes(x, residual):
    return ops.nn.LnAddDropout([3, 4], 0.0)(x, residual)


def convolution(data_format):
    return lambda x, w, b, r: ops.conv2d_bias_act(x, w, b, residual=r, act="identity", data_format=data_format)


def quantised_linear(x):
    flow.manual_seed(0)
    return ops.nn.W8A8Linear.from_float(flow.nn.Linear(4, 5))(x.detach()).detach()


CASES = {
    "einsum merging axes": (einsum("abc,cd->abd"), (2, 3, 4), (4, 5)),
    "einsum transposing": (einsum("bca,dcb->dba"), (2, 3, 4), (5, 3, 2)),
    "einsum outer": (einsum("ab,c->cab"), (2, 3), (4,)),
    "einsum in place": (einsum("ab,cb->ac"), (2, 3), (4, 3)),
    "einsum elementwise": (einsum("ab,ab->ab"), (2, 3), (2, 3)),
    "einsum dot": (einsum("a,a->"), (3,), (3,)),
    "einsum sum": (einsum("abc->b"), (2, 3, 4)),
    "einsum diagonal": (einsum("aba->b"), (3, 2, 3)),
    "einsum identity": (einsum("ab->ab"), (3, 2)),
    "packed attention": (lambda qkv: ops.fused_self_attention(qkv, 2), (3, 2, 24)),
    "composed attention": (composed_attention, (2, 3, 2, 4), (2, 3, 2, 4), (2, 3, 2, 4), (2, 5)),
    "norm over two axes": (norm_over_two_axes, (2, 3, 4), (2, 3, 4)),
    "NHWC convolution": (convolution("NHWC"), (2, 4, 4, 3), (5, 3, 1, 1), (5,), (2, 4, 4, 5)),
    "NCHW convolution": (convolution("NCHW"), (2, 3, 4, 4), (5, 3, 1, 1), (5,), (2, 5, 4, 4)),
    "quantised linear": (quantised_linear, (2, 3, 4)),
    "ctc": (lambda x: ops.loss_ctc(x, [[1], [2]], [4, 3], [1, 1], blank=0, reduction="none"), (4, 2, 3)),
}


def detached_slice(array):
    return flow.tensor(np.stack([np.full_like(array, 7), array]))[1].detach()


@pytest.mark.parametrize("name", CASES)
def test_detached_slices_give_what_whole_tensors_do(name):
    function, *shapes = CASES[name]

    def outcome(make):
        rng = np.random.default_rng(0)
        inputs = [make(rng.standard_normal(shape, np.float32)).requires_grad_() for shape in shapes]
        y = function(*inputs)
        if not y.requires_grad:
            return [y]
        y.backward(make(rng.standard_normal(tuple(y.shape), np.float32)))
        return [y, *(x.grad for x in inputs)]

    for got, want in zip(outcome(detached_slice), outcome(flow.tensor), strict=True):
        np.testing.assert_array_equal(got.numpy(), want.numpy())


def test_a_transposed_slice_in_an_int8_gemm():
    a, weights = (np.random.default_rng(0).integers(-9, 9, shape, np.int8) for shape in [(3, 16), (2, 5, 16)])
    y = ops.gemm_w8a8(flow.tensor(a), flow.tensor(weights)[1].T.detach(), 1.0, 1.0, out_dtype=flow.float32)
    np.testing.assert_array_equal(y.numpy(), np.float32(a) @ np.float32(weights[1]).T)


def test_what_cannot_be_a_detached_slice_is_not_copied():
    x = flow.randn(2, 3)
    assert all(viewable(tensor) is tensor for tensor in (x[1], x.clone().requires_grad_() * 2))


def test_a_large_tensor_is_copied_only_if_it_has_lost_its_offset():
    x = flow.randn(2, 256, 256)
    assert all(viewable(tensor) is tensor for tensor in (x, x[0].detach(), x[0].T, flow.nn.Parameter(x)))
    for lost in (x[1].detach(), x[1].T.detach(), flow.nn.Parameter(x[1].detach())):
        np.testing.assert_array_equal(viewable(lost).T.numpy(), lost.numpy().T)


@pytest.mark.parametrize("rows", [3, 4000])
def test_a_detached_slice_that_gains_a_history_in_place(rows):
    x, weight = flow.randn(2, rows, 4, 5)[1].detach(), flow.randn(5, 6)
    addend = flow.zeros(rows, 4, 5, requires_grad=True)
    x += addend
    y = ops.einsum("abc,cd->abd", x, weight)
    np.testing.assert_allclose(y.numpy(), x.numpy() @ weight.numpy(), rtol=1e-4, atol=1e-4)
    y.sum().backward()
    np.testing.assert_allclose(addend.grad.numpy(), np.broadcast_to(weight.numpy().sum(1), x.shape), atol=1e-4)
