"""`save_programs` runs on this release, and the tests on the later one."""

import pytest
import torch
from torch.nn import functional as F

import lightop.torch
from lightop.torch._backend import call, dtensor  # noqa: F401  # it gives the ops on shards their shapes

MINUS = 5
DTYPES = [torch.float32, torch.bfloat16, torch.int8, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2]


def operands():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in ((4, 6), 6, 6, 6)]


def with_gradients(y, inputs):
    return y, torch.autograd.grad(y.sin().sum(), inputs)


class Norm(torch.nn.Module):
    def forward(self, x, weight, bias):
        return lightop.torch.layernorm(x, weight, bias, eps=0.25)


class NormOnShard(torch.nn.Module):
    def forward(self, x, weight, bias):
        return torch.ops.lightop_shard.layernorm(x, weight, bias, 0.25, None, False, [8, 6, 4, 0], [8, 6, 4, 0])[0]


def save_programs(folder):
    inputs = operands()[:3]
    torch.save(with_gradients(Norm()(*inputs), inputs), folder / "expected.pt")
    for module in (Norm, NormOnShard):
        program = torch.export.export(module(), tuple(inputs))
        torch.export.save(program, folder / f"{module.__name__}.pt2")
        torch.export.save(program.run_decompositions({}), folder / f"{module.__name__}_functional.pt2")


@pytest.mark.parametrize("name", ["Norm", "Norm_functional", "NormOnShard", "NormOnShard_functional"])
def test_an_exported_program_opens(name):
    inputs = operands()[:3]
    y = torch.export.load(f"{name}.pt2").module()(*inputs)
    torch.testing.assert_close(with_gradients(y, inputs), torch.load("expected.pt"))


def eagerly(function, *examples):
    return function


def compiled(function, *examples):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def exported(function, *examples):
    module = torch.nn.Module()
    module.forward = function
    torch.export.save(torch.export.export(module, examples).run_decompositions({}), "program.pt2")
    return torch.export.load("program.pt2").module()


MODES = pytest.mark.parametrize("mode", [eagerly, compiled, exported])


@MODES
def test_callers_that_know_nothing_new(mode):
    inputs = operands()[:3]
    y = mode(Norm().forward, *inputs)(*inputs)
    torch.testing.assert_close(with_gradients(y, inputs), torch.load("expected.pt"))


def shifted(x, weight, bias, shift):
    return call("layernorm", x, weight, bias, 0.25, None, shift, 2.0, MINUS)[0]


def expected_shifted(x, weight, bias, shift):
    return F.layer_norm(x, [6], weight + 2, bias, 0.25) - shift


@MODES
def test_new_arguments(mode):
    inputs = operands()
    y = mode(shifted, *inputs)(*inputs)
    torch.testing.assert_close(with_gradients(y, inputs), with_gradients(expected_shifted(*inputs), inputs))


@pytest.mark.parametrize("mode", [eagerly, compiled])
def test_new_arguments_on_a_shard(mode):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        mesh, (x, *others) = init_device_mesh("cpu", (2,)), operands()
        y = mode(shifted)(
            DTensor.from_local(x, mesh, [Shard(0)]), *(DTensor.from_local(t.detach(), mesh) for t in others)
        )
        assert y.placements == (Shard(0),)
        torch.testing.assert_close(with_gradients(y.to_local(), x), with_gradients(expected_shifted(x, *others), x))
    finally:
        torch.distributed.destroy_process_group()


def test_new_arguments_are_checked():
    first = (*operands()[:3], 0.25, None)
    with pytest.raises(ValueError, match=r"sign must be 0 \(plus\) or 5 \(minus\), got 1"):
        call("layernorm", *first, None, 0.0, 1)
    with pytest.raises(ValueError, match=r"shift must have shape \[6\], got \[5\]"):
        call("layernorm", *first, torch.ones(5))
    with pytest.raises(TypeError, match="gain must be a number, got str"):
        call("layernorm", *first, None, "2")


@MODES
def test_many_arguments(mode):
    def function(x, count):
        return call("crowd", *[None] * 34, x, count, *range(17), 3.0)[-1]

    x, count = torch.ones(2, requires_grad=True), torch.zeros(1)
    y = mode(function, x, count.clone())(x, count)
    assert (y.tolist(), torch.autograd.grad(y, x, torch.ones(2))[0].tolist(), count.item()) == ([3, 3], [3, 3], 1)


def decode(cache, rows):
    """Reads a view of the cache before, between and after two writes."""
    view = cache.transpose(0, 1)[:, 1:, ::2]
    before = view.clone()
    assert call("write_cache", view, rows, 1) == ()
    between = view.clone()
    call("write_cache", view, rows)
    return before, between, view.clone()


def check_decoding(function, dtype):
    cache, rows = torch.ones(5, 2, 6).to(dtype), torch.arange(12.0).reshape(2, 2, 3).to(dtype)
    expected, reads = cache.clone(), []
    view = expected.transpose(0, 1)[:, 1:, ::2]
    for position in (None, 1, 0):
        if position is not None:
            view[:, position : position + 2] = rows
        reads.append(view.clone())
    got = function(decode, cache.clone(), rows)(cache, rows)
    torch.testing.assert_close((*got, cache), (*reads, expected), rtol=0, atol=0)


@MODES
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_cache_is_written_in_order(mode, dtype):
    check_decoding(mode, dtype)


def test_inductor_writes_a_cache_where_it_lies():
    from torch._inductor.utils import run_and_get_code

    cache, rows = torch.zeros(2, 8, 3), torch.ones(2, 1, 3)
    write = torch.compile(lambda position: call("write_cache", cache, rows, position), fullgraph=True, dynamic=True)
    _, (code,) = run_and_get_code(write, 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        write(5)
    assert cache.sum((0, 2)).tolist() == [0, 0, 6, 0, 0, 6, 0, 0]
    assert "empty_strided_cpu((" not in code


def test_a_cache_past_2_to_the_31():
    cache = torch.empty(2, 1 << 28, 9, dtype=torch.int8)  # of which two pages are touched
    call("write_cache", cache[..., ::2], torch.full((2, 1, 5), 7, dtype=torch.int8), (1 << 28) - 1)
    assert cache[:, -1, ::2].tolist() == [[7] * 5] * 2


def test_autograd_sees_a_write():
    cache, weight = torch.zeros(1, 2, 3), torch.ones(3, requires_grad=True)
    loss = (cache * weight).sum()
    call("write_cache", cache, torch.ones(1, 1, 3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="write_cache has no gradient and writes in place"):
        call("write_cache", cache, weight.expand(1, 1, 3))
    with pytest.raises(ValueError, match="must not share memory"):
        call("write_cache", cache.expand(2, 2, 3), torch.ones(2, 1, 3))


@MODES
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float8_e4m3fn, 0x7E), (torch.float8_e5m2, 0x5F)], ids=str)
def test_float8_results(mode, dtype, bits):
    x = torch.tensor([bits], dtype=torch.uint8)
    y = mode(lambda x: call("as_float8", x, dtype)[0], x)(x)
    assert (y.dtype, y.item()) == (dtype, 448)


def test_a_dtype_attribute_has_its_own_choices():
    with pytest.raises(TypeError, match="dtype must be float8_e4m3fn or float8_e5m2, got float16"):
        call("as_float8", torch.ones(1, dtype=torch.uint8), torch.float16)
