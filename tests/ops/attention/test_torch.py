"""Attention in PyTorch: the dispatcher, compilation, autocast, memory, and Hugging Face's T5."""

import copy
import ctypes

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import T5Config
from transformers.models.t5.modeling_t5 import T5Attention

import lightop.torch as ops
from lightop._core import abi
from lightop._ops import OPS
from lightop._ops.attention import ops as attention
from tests.ops.attention.cases import PACKED_LAYOUTS


def leaves(device, dtype, *shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("composed", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.sampled(2)
def test_one_compiled_graph_serves_every_length(monkeypatch, device, packed, composed):
    def attend(x, memory, relative_bias):
        options = {"layout": "BSHD", "relative_bias": relative_bias, "causal": True, "p": 0.1, "seed": 3}
        if packed:
            return ops.fused_self_attention(x.flatten(2), 2, **options)
        return ops.attention(x, memory, memory, **options)

    if composed:
        monkeypatch.setattr(attention, "_ask_teller", lambda *problem: False)
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, (batch, queries, keys) in enumerate([(3, 5, 7), (4, 11, 6)]):
        offsets = queries + (queries if packed else keys) - 1
        inputs = leaves(device, torch.bfloat16, (batch, queries, 2, 96), (batch, keys, 2, 96), (2, offsets))
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            outputs = compiled(*inputs), attend(*inputs)
        got, want = ((y, *torch.autograd.grad(y.sum(), inputs[::2])) for y in outputs)
        torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_autocast_narrows_q_k_and_v_but_not_the_bias(device):
    q, bias = leaves(device, torch.float32, (2, 9, 2, 32), (9, 9))
    with torch.autocast(device, torch.bfloat16):
        y = ops.attention(q, q.bfloat16(), q, layout="BSHD", bias=bias)
    assert y.dtype == torch.bfloat16
    assert y.equal(ops.attention(*[q.bfloat16()] * 3, layout="BSHD", bias=bias))
    assert [grad.dtype for grad in torch.autograd.grad(y.sum(), (q, bias))] == [torch.float32] * 2


def relative_bias_of(layer, length):
    offsets = torch.arange(1 - length, length, device=layer.q.weight.device)
    buckets = layer._relative_position_bucket(
        offsets, not layer.is_decoder, layer.relative_attention_num_buckets, layer.relative_attention_max_distance
    )
    return layer.relative_attention_bias(buckets).T


def fused_t5(layer, x, memory, padding, form):
    length, heads = x.shape[1], layer.n_heads
    options = {"layout": "BSHD", "scale": 1.0, "masked_out": padding, "causal": form == "decoder"}
    if form == "dense":
        options["bias"] = layer.compute_bias(length, length)
    elif form != "cross":
        options["relative_bias"] = relative_bias_of(layer, length)
    q, k, v = (part(t).unflatten(2, (heads, -1)) for part, t in [(layer.q, x), (layer.k, memory), (layer.v, memory)])
    if form == "packed":
        return layer.o(ops.fused_self_attention(torch.cat([q, k, v], 3).flatten(2), heads, **options))
    return layer.o(ops.attention(q, k, v, **options).flatten(2))


def stock_t5(layer, x, memory, padding, form):
    hidden = (
        padding | torch.ones(x.shape[1], x.shape[1], device=x.device).triu(1).bool() if form == "decoder" else padding
    )
    mask = hidden.to(x.dtype) * torch.finfo(x.dtype).min
    return layer(x, mask=mask, key_value_states=memory if form == "cross" else None)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["relative", "dense", "packed", "decoder", "cross"])
def test_outputs_and_gradients_match_hugging_faces_t5(device, form, dtype):
    """Against its layer in float64. Ours may err twice as much as its own does in the same dtype, plus one rounding."""
    config = T5Config(d_model=48, d_kv=32, num_heads=3, is_decoder=form in ("decoder", "cross"))
    config._attn_implementation = "eager"
    x, memory, incoming = leaves(device, dtype, (2, 70, 48), (2, 45, 48), (2, 70, 48))
    layer = T5Attention(config, has_relative_attention_bias=form != "cross", layer_idx=0).to(device, dtype).eval()
    keys = 45 if form == "cross" else 70
    padding = (torch.arange(keys) >= torch.tensor([keys, 33])[:, None, None, None]).to(device)

    def results(attend, dtype):
        own = copy.deepcopy(layer).to(dtype)
        inputs = [tensor.detach().to(dtype).requires_grad_() for tensor in ((x, memory) if form == "cross" else (x,))]
        y = attend(own, inputs[0], inputs[-1], padding, form)
        return y, *torch.autograd.grad(y, [*inputs, *own.parameters()], incoming.to(dtype))

    exact = results(stock_t5, torch.float64)
    for ours, theirs, want in zip(results(fused_t5, dtype), results(stock_t5, dtype), exact, strict=True):
        assert (ours - want).norm() <= 2 * (theirs - want).norm() + torch.finfo(dtype).eps * want.norm()


class Recorder(TorchDispatchMode):
    """Notes every operator that makes or writes memory."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if not operator.is_view and operator is not torch.ops.aten._unsafe_view.default:
            self.names.append(operator.name())
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize("layout", PACKED_LAYOUTS)
def test_an_mt5_block_has_no_transpose_or_copy(device, layout):
    """Nothing but products, sums and lightop's ops touches memory, forward or backward."""
    length, heads, width = 24, 2, 64
    rows = (length, 3, width) if layout == "SBHD" else (3, length, width)
    shapes = rows, (width,), (3 * width, width), (heads, 2 * length - 1), *[(width, width)] * 4
    tensors = x, norm, qkv, relative_bias, out, gate, up, down = leaves(device, torch.bfloat16, *shapes)
    padding, incoming = torch.zeros(3, 1, 1, length, dtype=torch.bool, device=device), torch.ones_like(x)
    linear = torch.nn.functional.linear

    def step():
        options = {"scale": 1.0, "relative_bias": relative_bias, "masked_out": padding, "p": 0.1, "seed": 1}
        context = ops.fused_self_attention(linear(ops.rmsnorm(x, norm), qkv), heads, layout=layout, **options)
        hidden = x + linear(context, out)
        normed = ops.rmsnorm(hidden, norm)
        y = hidden + linear(ops.geglu(linear(normed, gate), linear(normed, up), approximate="tanh"), down)
        torch.autograd.grad(y, tensors, incoming)

    with Recorder() as recorder:
        step()
    op = f"lightop::self_attention_{layout.lower()}"
    assert {op, f"{op}_backward"} <= set(recorder.names)
    assert {name for name in recorder.names if not name.startswith("lightop::")} == {"aten::mm", "aten::add.Tensor"}

    # The profiler also sees what an operator does inside.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    names = {event.name for event in profile.events()}
    assert "aten::mm" in names
    assert not names & {"aten::copy_", "aten::clone", "aten::contiguous", "aten::cat"}


def test_backward_keeps_nothing_of_the_scores_size(device):
    qkv, relative_bias = leaves(device, torch.bfloat16, (300, 2, 4 * 3 * 32), (4, 599))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        y = ops.fused_self_attention(qkv, 4, relative_bias=relative_bias, p=0.1)
    statistics, seed = 2 * 4 * 300 * 8, 16
    assert sum(saved) == qkv.nbytes + y.nbytes + relative_bias.nbytes + statistics + seed


@pytest.mark.parametrize("name", ["attention_bshd", "attention_bshd_backward"])
def test_the_workspace_is_linear_in_the_length_with_a_relative_bias(device, name):
    def workspace_bytes(length):
        op, operand = OPS[name], abi.TensorType((2, length, 8, 64), "bfloat16")
        types = dict.fromkeys(("q", "k", "v", "y", "grad_y"), operand)
        types["relative_bias"] = abi.TensorType((8, 2 * length - 1), "float32")
        types["stats"] = abi.TensorType((2, 8, length, 2), "float32")
        inputs = [types[t.name].view() if t.name in types else None for t in op.inputs]
        for view in filter(None, inputs):
            view.strides[: view.rank] = torch.empty(view.shape[: view.rank], device="meta").stride()
        wanted = {f"grad_{n}_dtype": types[n].dtype for n in ("q", "k", "v", "relative_bias")}
        attrs = {"p": 0.1} | ({"for_backward": True} if op.backward else wanted)
        call, needed = abi.make_call(op, inputs, [abi.CTensor() for _ in op.outputs], attrs), ctypes.c_size_t()
        context, core = abi.CContext(device=abi.DEVICES.index(device)), abi.library()
        abi.check(core.lightop_infer(ctypes.byref(call)))
        abi.check(core.lightop_workspace_size(ctypes.byref(call), ctypes.byref(context), ctypes.byref(needed)))
        return needed.value

    assert workspace_bytes(65536) <= 8.1 * workspace_bytes(8192)


def test_a_compiled_graph_serves_any_packing(device):
    def attend(x, starts, longest):
        return ops.attention_varlen(x, x, x, starts, starts, max_q=longest, max_k=longest, causal=True, window=4)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, (starts, longest) in enumerate([([0, 7, 7, 19], 12), ([0, 3, 6, 9, 20, 23], 11)]):
        (x,) = leaves(device, torch.bfloat16, (starts[-1], 2, 32))
        arguments = x, torch.tensor(starts, dtype=torch.int32, device=device), longest
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            outputs = compiled(*arguments), attend(*arguments)
        torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in outputs), rtol=0, atol=0)


def assert_near(got, want):
    """For two orders of the same sums in bfloat16."""
    assert (got.float() - want.float()).norm() <= 2**-7 * want.float().norm()


@pytest.mark.cuda
@torch.no_grad()
def test_one_cuda_graph_serves_a_growing_cache(device):
    q, k, v = leaves(device, torch.bfloat16, (2, 8, 1, 128), *[(2, 2, 3000, 128)] * 2)
    lengths, graph = torch.ones(2, dtype=torch.int32, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ops.attention(q, k, v, layout="BHSD", causal=True, window=2000, key_lengths=lengths)
    for ends in ([1, 70], [129, 2500], [3000, 2001]):
        lengths.copy_(torch.tensor(ends))
        graph.replay()
        for sample, end in enumerate(ends):
            seen = [x[sample : sample + 1, :, max(end - 2000, 0) : end].float() for x in (k, v)]
            assert_near(y[sample], ops.attention(q[sample : sample + 1].float(), *seen, layout="BHSD")[0])


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("samples", "length", "heads", "first"), [(66000, 3, 1, 0), (2, 200, 8, 2**21)], ids=["many", "past 32 bits"]
)
def test_packed_samples_equal_padded_ones_at_large_indices(device, samples, length, heads, first):
    (x,) = leaves(device, torch.bfloat16, (samples, length, heads, 128))
    tokens = torch.cat([x.new_empty(first, heads, 128), x.flatten(0, 1)])
    starts = torch.arange(samples + 1, dtype=torch.int32, device=device) * length + first
    packed = ops.attention_varlen(tokens, tokens, tokens, starts, starts, max_q=length, max_k=length, causal=True)
    outputs = packed[first:].view(x.shape), ops.attention(x, x, x, layout="BSHD", causal=True)
    for got, want in zip(*((y, *torch.autograd.grad(y, x, x)) for y in outputs), strict=True):
        assert_near(got, want)
