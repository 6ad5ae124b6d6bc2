"""optimize finds the rotary embedding as models spell it, on every framework, and leaves its near misses."""

import contextlib

import numpy as np
import pytest

from tests.models import blocks

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore:lightop.optimize found nothing")]
DEPTH = 8
empty_like = None


def swapped(lib, x):
    return x.transpose([0, 2, 1, 3]) if hasattr(lib, "in_dynamic_mode") else x.transpose(1, 2)


def halves(lib, x):
    return lib.concat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1)


def rms_norm(x, weight):
    return x * ((x * x).mean(-1, keepdim=True) + 0.1).rsqrt() * weight


# Each takes q and k as [B, S, H, D], cos and sin as [B, S, R], and a norm's weight.
def llama(lib, q, k, cos, sin, weight):
    q, k, cos, sin = swapped(lib, q), swapped(lib, k), cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + halves(lib, q) * sin, k * cos + halves(lib, k) * sin


def by_tokens(lib, q, k, cos, sin, weight):
    cos, sin = cos[:, :, None], sin[:, :, None]
    return halves(lib, q) * sin + cos * q, halves(lib, k) * sin + cos * k


def qwen3(lib, q, k, cos, sin, weight):
    return llama(lib, rms_norm(q, weight), rms_norm(k, weight), cos, sin, weight)


def gemma3(lib, q, k, cos, sin, weight):
    q, k = rms_norm(swapped(lib, q), 1.0 + weight), rms_norm(swapped(lib, k), 1.0 + weight)
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + halves(lib, q) * sin, k * cos + halves(lib, k) * sin


def norm_of_q_alone(lib, q, k, cos, sin, weight):
    return llama(lib, rms_norm(q, weight), k, cos, sin, weight)


def partial(lib, q, k, cos, sin, weight):
    q, k, cos, sin, width = swapped(lib, q), swapped(lib, k), cos.unsqueeze(1), sin.unsqueeze(1), cos.shape[-1]
    q_part, k_part = q[..., :width], k[..., :width]
    q_part, k_part = q_part * cos + halves(lib, q_part) * sin, k_part * cos + halves(lib, k_part) * sin
    return lib.concat([q_part, q[..., width:]], -1), lib.concat([k_part, k[..., width:]], -1)


def gptj(lib, q, k, cos, sin, weight):
    partners = lib.stack([-q[:, :, :, 1::2], q[:, :, :, ::2]], -1).flatten(-2)
    return q * cos.unsqueeze(2) + partners * sin.unsqueeze(2), k


def gpt_oss(lib, q, k, cos, sin, weight):
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    low, high = q.chunk(2, -1)
    return lib.concat([low * cos - high * sin, high * cos + low * sin], -1), k


def pairs_stacked(lib, q, k, cos, sin, weight):
    even, odd, cos, sin = q[..., ::2], q[..., 1::2], cos.unsqueeze(2), sin.unsqueeze(2)
    return lib.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2), k


def pairs_filled_in(lib, q, k, cos, sin, weight):
    even, odd = q[..., 0::2], q[..., 1::2]
    cos, sin, out = cos.unsqueeze(2), sin.unsqueeze(2), lib.empty_like(q)
    out[..., 0::2] = even * cos - odd * sin
    out[..., 1::2] = even * sin + odd * cos
    return out, k


def filled_in_the_other_way(lib, q, k, cos, sin, weight):
    even, odd, cos, sin, out = q[..., 0::2], q[..., 1::2], cos.unsqueeze(2), sin.unsqueeze(2), lib.empty_like(q)
    out[..., 1::2] = even * cos - odd * sin
    out[..., 0::2] = even * sin + odd * cos
    return out, k


def filled_in_under_another_name(lib, q, k, cos, sin, weight):
    even, odd, cos, sin = q[..., 0::2], q[..., 1::2], cos.unsqueeze(2), sin.unsqueeze(2)
    out = alias = lib.empty_like(q)
    out[..., 0::2] = even * cos - odd * sin
    out[..., 1::2] = even * sin + odd * cos
    return out * 2, alias


def three_axes(lib, q, k, cos, sin, weight):
    q, k, cos, sin = q[0], k[0], cos[0].unsqueeze(-2), sin[0].unsqueeze(-2)
    return q * cos + halves(lib, q) * sin, k * cos + halves(lib, k) * sin


def other_sign(lib, q, k, cos, sin, weight):
    return q * cos.unsqueeze(2) + lib.concat([q[..., 4:], -q[..., :4]], -1) * sin.unsqueeze(2), k


def uneven_halves(lib, q, k, cos, sin, weight):
    return q * cos.unsqueeze(2) + lib.concat([-q[..., 2:], q[..., :2]], -1) * sin.unsqueeze(2), k


def pairs_the_other_way(lib, q, k, cos, sin, weight):
    partners = lib.stack([-q[..., ::2], q[..., 1::2]], -1).flatten(-2)
    return q * cos.unsqueeze(2) + partners * sin.unsqueeze(2), k


def another_tensors_partners(lib, q, k, cos, sin, weight):
    return q * cos.unsqueeze(2) + halves(lib, q.exp()) * sin.unsqueeze(2), k


def tables_for_each_head(lib, q, k, cos, sin, weight):
    cos, sin = q.detach().cos(), q.detach().sin()
    return q * cos + halves(lib, q) * sin, k


def learned_tables(lib, q, k, cos, sin, weight):
    cos, sin = (cos * weight).unsqueeze(2), sin.unsqueeze(2)
    return q * cos + halves(lib, q) * sin, k


def last_part(lib, q, k, cos, sin, weight):
    part = q[..., 4:]
    return lib.concat([part * cos.unsqueeze(2) + halves(lib, part) * sin.unsqueeze(2), q[..., :4]], -1), k


def read_in_between(lib, q, k, cos, sin, weight):
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    q = q * cos + halves(lib, q) * sin
    k = k + q.sum()
    return q, k * cos + halves(lib, k) * sin


CALLS = {
    **{
        each: {"rope_bshd": 1} for each in (llama, by_tokens, gptj, three_axes, gpt_oss, pairs_stacked, pairs_filled_in)
    },
    **{each: {"rmsnorm_rope_bshd": 1} for each in (qwen3, gemma3)},
    norm_of_q_alone: {"rope_bshd": 1, "rmsnorm": 1},
    partial: {"rope_bhsd": 1},
    read_in_between: {"rope_bshd": 2},
    **{each: {} for each in (other_sign, uneven_halves, pairs_the_other_way, another_tensors_partners)},
    **{each: {} for each in (tables_for_each_head, learned_tables, last_part)},
    **{each: {} for each in (filled_in_the_other_way, filled_in_under_another_name)},
}
WITH_HALF_TABLES = (partial, gpt_oss, last_part, pairs_stacked, pairs_filled_in, filled_in_the_other_way)
WITH_HALF_TABLES += (filled_in_under_another_name,)


def module_of(library, spelling):
    class Rotary(blocks.layers_of(library).Module):
        def forward(self, q, k, cos, sin):
            return spelling(library, q, k, cos, sin, self.weight)

    values = blocks.random_tensor(library, (DEPTH,))
    if not blocks.is_paddle(library):
        return blocks.block(Rotary, weight=library.nn.Parameter(values))
    module = blocks.block(Rotary, weight=library.create_parameter([DEPTH], "float32"))
    module.weight.set_value(values)
    return module


def observed(library, module, rotary):
    """The results, with their strides on PyTorch, and the gradients."""
    heads = [blocks.random_tensor(library, (2, 5, count, DEPTH), count).requires_grad_(True) for count in (3, 2)]
    results = module(*heads, *(blocks.random_tensor(library, (2, 5, rotary), seed) for seed in (4, 5)))
    sum((y * blocks.random_tensor(library, tuple(y.shape))).sum() for y in results).backward()
    grads = [each.grad for each in (*heads, module.weight) if each.grad is not None]
    strides = [y.stride() for y in results if library.__name__ == "torch"]
    return [np.array(each.detach().numpy()) for each in (*results, *grads)], strides


@pytest.mark.parametrize("spelling", CALLS, ids=lambda each: each.__name__)
@pytest.mark.unsampled
def test_a_spelling(eager_framework, spelling, monkeypatch):
    library, api = eager_framework.library, eager_framework.api
    if eager_framework.framework != "torch":
        blocks.fuse_at_any_size(api, monkeypatch)
    rotary = DEPTH // 2 if spelling in WITH_HALF_TABLES else DEPTH
    want, wanted_strides = observed(library, module_of(library, spelling), rotary)
    fused = api.optimize(module_of(library, spelling))
    with blocks.counted_ops(api) as counts:
        got, strides = observed(library, fused, rotary)
    assert (counts, strides) == (CALLS[spelling], wanted_strides)
    for own, stock in zip(got, want, strict=True):
        np.testing.assert_allclose(own, stock, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize("compiles", [False, True])
def test_in_a_function_that_forward_defines(pytorch, monkeypatch, is_swapped, compiles):
    torch = pytorch.library
    monkeypatch.setitem(globals(), "empty_like", torch.empty_like)  # a function with a closure is not followed

    class Wan(torch.nn.Module):
        def forward(self, x, tables):
            def rotated(x, cos, sin):
                even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
                cos, sin, out = cos[..., 0::2], sin[..., 1::2], empty_like(x)
                out[..., 0::2] = even * cos - odd * sin
                out[..., 1::2] = even * sin + odd * cos
                return out.type_as(x)

            return rotated(x, *tables)

    x, tables = torch.randn(2, 5, 3, DEPTH).bfloat16(), torch.randn(2, 1, 5, 1, DEPTH)
    x, tables = (x.transpose(1, 2), tables.transpose(2, 3)) if is_swapped else (x, tables)
    model, graphs = pytorch.api.optimize(Wan()), []
    torch.compiler.reset()
    run = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    with blocks.counted_ops(pytorch.api) if not compiles else contextlib.nullcontext() as counts:
        got = (run if compiles else model)(x, tuple(tables))
    torch.testing.assert_close(got, Wan()(x, tuple(tables)), check_stride=True)
    assert "rope" in (graphs[0].code if compiles else " ".join(counts))
