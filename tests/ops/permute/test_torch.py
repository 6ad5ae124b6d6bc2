"""permute with what only PyTorch has: complex gradients, 16 axes and a GPU."""

import pytest
import torch

import lightop.torch as ops


def test_the_result_is_a_dense_copy(device):
    x = torch.randn(4, 6, device=device).t()
    for dims in ((0, 1), (1, 0)):
        y = ops.permute(x, dims)
        assert y.is_contiguous()
        assert y.data_ptr() != x.data_ptr()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_float8(device, dtype):
    bits = torch.arange(256, device=device).to(torch.uint8).reshape(8, 32)
    y = ops.permute(bits.view(dtype), (1, 0))
    assert y.dtype == dtype
    assert torch.equal(y.view(torch.uint8), bits.T)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.complex128], ids=str)
def test_wide_gradients_and_lazy_conjugates(device, dtype):
    x = torch.randn(2, 3, 4, dtype=dtype, device=device, requires_grad=True)
    y, grad = ops.permute(x.conj(), (1, 2, 0)), torch.randn(3, 4, 2, dtype=dtype, device=device)
    assert torch.equal(y, x.conj().permute(1, 2, 0))
    assert torch.equal(torch.autograd.grad(y, x, grad)[0], grad.permute(2, 0, 1).conj())


def test_sixteen_axes_and_no_more(device):
    x, dims = torch.randn((2,) * 16, device=device, requires_grad=True), (*range(1, 8), 0, *range(9, 16), 8)
    y = ops.permute(x, dims)
    assert torch.equal(y, x.permute(dims))
    assert torch.equal(torch.autograd.grad(y, x, y)[0], x)
    with pytest.raises(ValueError, match="x must have at most 16 axes, got 17"):
        ops.permute(x[None], range(17))


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(3, (1 << 31) + 1), (46349, 46351)], ids=str)
def test_past_two_to_the_31(device, shape):
    x = torch.randint(256, shape, dtype=torch.uint8, device=device)
    y = ops.permute(x, (1, 0))
    assert torch.equal(y, x.t())
    assert torch.equal(ops.permute(y, (1, 0)), x)
