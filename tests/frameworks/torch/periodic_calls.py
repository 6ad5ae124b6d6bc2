"""A periodic call for each way that a family's GPU kernels walk a tensor. Each is made on demand, by name."""

from functools import partial

import torch
from torch.nn import functional as F

import lightop.torch as ops
from tests import drivers
from tests.frameworks.torch.periodic import DROPOUT, PERIOD, Periodic
from tests.ops.quant_gemm.checkpoints import Experts, block

CPU = drivers.make(drivers.Key("torch", "eager", "cpu"))


def samples(*shape):
    return torch.randn(PERIOD, *shape).half()


def int8_samples(*shape):
    return torch.randint(-128, 128, (PERIOD, *shape), dtype=torch.int8)


def affine(width):
    return [torch.randn(width), torch.randn(width)]


def layernorm(width):
    return Periodic(ops.layernorm, lambda x, w, b: F.layer_norm(x, [width], w, b), [samples(width)], affine(width))


def ln_add_dropout(width):
    return Periodic(
        partial(ops.ln_add_dropout, **DROPOUT),
        lambda drop, x, residual, w, b: F.layer_norm(drop(x) + residual, [width], w, b),
        [samples(width), samples(width)],
        affine(width),
        has_dropout=True,
    )


def bias_gelu():
    return Periodic(ops.bias_gelu, lambda x, bias: F.gelu(x + bias), [samples(3001)], [torch.randn(3001)])


def swiglu():
    return Periodic(ops.swiglu, lambda gate, up: F.silu(gate) * up, [samples(4096), samples(4096)])


def bias_dropout_add():
    return Periodic(
        lambda x, residual, bias: ops.bias_dropout_add(x, bias, residual, **DROPOUT),
        lambda drop, x, residual, bias: drop(x + bias) + residual,
        [samples(1024), samples(1024)],
        [torch.randn(1024)],
        has_dropout=True,
    )


# Keeps the rows few. Tensor cores truncate their sums, which a million like terms would show in a weight's gradient.
_WIDE = 8192
_WIDEST = 20_000  # so that 2^31 elements are few enough rows for the teller to train on lightop's GEMM


def _weight(*shape):
    """In float32, so that a gradient that is summed over the whole batch stays finite."""
    return (torch.randn(shape) / shape[-1] ** 0.5).half().float()


def mlp():
    def reference(x, w1, b1, w2, b2):
        return F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2)

    shared = [_weight(384, _WIDEST), torch.randn(384), _weight(_WIDEST, 384), torch.randn(_WIDEST)]
    return Periodic(partial(ops.mlp, act="gelu"), reference, [samples(4, _WIDEST)], shared, incoming_scale=2**-8)


def gated_mlp():
    def reference(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    weights = [_weight(384, _WIDEST), _weight(384, _WIDEST), _weight(_WIDEST, 384)]
    return Periodic(ops.gated_mlp, reference, [samples(4, _WIDEST)], weights, incoming_scale=2**-8)


def linears():
    def reference(x, w1, b1, w2, b2):
        return torch.cat([F.linear(x, w1, b1), F.linear(x, w2, b2)], -1)

    shared = [_weight(40, _WIDEST), torch.randn(40), _weight(24, _WIDEST), torch.randn(24)]
    return Periodic(
        lambda *tensors: torch.cat(torch.ops.lightop.two_linears(*tensors), -1),
        *(reference, [samples(4, _WIDEST)], shared),
        incoming_scale=2**-8,
    )


def float_experts():
    def function(x, weights, ids, w1, w2):
        rows = (each.flatten(0, 1) for each in (x, weights, ids))
        return ops.fused_experts(next(rows), w1, w2, *rows).view(x.shape)

    def reference(x, weights, ids, w1, w2):
        gate, up = torch.einsum("bth,btkih->btki", x, w1[ids]).chunk(2, -1)
        return torch.einsum("btki,btkhi,btk->bth", F.silu(gate) * up, w2[ids], weights)

    batched = [samples(4, _WIDE), samples(4, 1), torch.arange(PERIOD * 4).view(PERIOD, 4, 1) % 6]
    return Periodic(function, reference, batched, [_weight(6, 48, _WIDE), _weight(6, _WIDE, 24)])


def softmax(*shape):
    return Periodic(partial(ops.softmax, dim=1), partial(torch.softmax, dim=1), [samples(*shape)])


def masked_softmax():
    return Periodic(
        lambda x, hidden, bias: ops.scale_mask_softmax_dropout(x, hidden, scale=0.5, bias=bias, **DROPOUT),
        lambda drop, x, hidden, bias: drop((x * 0.5 + bias).masked_fill(hidden, -torch.inf).softmax(-1)),
        [samples(16, 512), samples(16, 512) > 1, samples(16, 512)],
        has_dropout=True,
    )


def channel_norm(function, reference, data_format, side):
    channels = 32
    axis, shape = (1, (channels, side, side)) if data_format == "NCHW" else (-1, (side, side, channels))
    return Periodic(
        partial(function, data_format=data_format),
        lambda x, w, b: F.silu(reference(x.movedim(axis, 1).contiguous(), w, b)).movedim(1, axis),
        [samples(*shape)],
        affine(channels),
    )


group_norm = partial(
    channel_norm,
    lambda x, w, b, **options: ops.gn_silu(x, 2, w, b, **options),
    lambda x, w, b: F.group_norm(x, 2, w, b),
)
# The whole batch has the statistics of one period.
batch_norm = partial(
    channel_norm,
    lambda x, w, b, **options: ops.bn_act(x, None, None, w, b, act="silu", training=True, **options),
    lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
)


def convolution(groups):
    options = {"padding": 1, "groups": groups}
    return Periodic(
        lambda x, r, w, b: ops.conv2d_bias_act(x, w, b, residual=r, act="silu", data_format="NHWC", **options),
        lambda x, r, w, b: F.silu(F.conv2d(x.movedim(-1, 1), w, b, **options).movedim(1, -1) + r),
        [samples(24, 32, 64), samples(24, 32, 64)],
        [(torch.randn(64, 64 // groups, 3, 3) / 8).half(), torch.randn(64).half()],
        trains=False,
    )


def dense_gemm():
    return Periodic(
        lambda a, scale, weight: ops.gemm_w8a8(a, weight.T, scale, 2.0**-10, out_dtype=torch.float16),
        lambda a, scale, weight: a.double() @ weight.double().T * scale * 2.0**-10,
        [int8_samples(512), torch.rand(PERIOD, 1) + 0.5],
        [torch.randint(-128, 128, (512, 512), dtype=torch.int8)],
        trains=False,
    )


def moe_gemm():
    experts = Experts.random((4, 512, 512), 8)
    weights = torch.from_numpy(experts.dequantized())
    return Periodic(
        lambda a, ids, packed: ops.moe_gemm_w8a8(a, 2.0**-4, packed, ids, out_dtype=torch.float16),
        lambda a, ids, _: torch.einsum("mk,mtnk->mtn", a.double(), weights[ids]) * 2.0**-4,
        [int8_samples(512), torch.tensor([[3], [0], [1]])],
        [experts.packed(CPU)],
        trains=False,
    )


def fused_experts():
    experts = [Experts.random(shape, group=64) for shape in [(4, 256, 1024), (4, 1024, 128)]]
    w1, w2 = (each.dequantized() for each in experts)
    return Periodic(
        lambda x, weights, ids, *packed: ops.fused_experts(x, *packed, weights, ids),
        lambda x, weights, ids, *_: torch.from_numpy(block(x.numpy(), w1, w2, weights.numpy(), ids.numpy())),
        [samples(1024), torch.rand(PERIOD, 1) + 0.5, torch.tensor([[3], [0], [1]])],
        [each.packed(CPU) for each in experts],
        trains=False,
    )


def labels(classes):
    """Targets, and the lengths of 12 frames and 4 labels at most."""
    return [torch.randint(1, classes, (PERIOD, 4)), torch.tensor([12, 9, 12]), torch.tensor([3, 2, 4])]


def ctc():
    return Periodic(
        partial(ops.loss_ctc, reduction="none"),
        lambda logits, *integers: F.ctc_loss(logits.log_softmax(-1), *integers, reduction="none"),
        [torch.randn(12, PERIOD, 4001).half(), *labels(4001)],
        axes=(1,),
    )


def rnnt_loss(logits, target, frames, length):
    scores, reach = logits.log_softmax(-1), {(0, 0): logits.new_zeros(())}
    blanks, emissions = scores[..., 0], scores[:, torch.arange(length), target[:length]]
    for t, u in ((t, u) for t in range(frames) for u in range(length + 1) if t or u):
        ways = [reach[t - 1, u] + blanks[t - 1, u]] if t else []
        ways += [reach[t, u - 1] + emissions[t, u - 1]] if u else []
        reach[t, u] = torch.stack(ways).logsumexp(0)
    return -reach[t, u] - blanks[t, u]


def rnnt():
    return Periodic(
        partial(ops.loss_rnnt, blank=0, reduction="none"),
        lambda *tensors: torch.stack([rnnt_loss(*sample) for sample in zip(*tensors, strict=True)]),
        [samples(12, 5, 1000), *labels(1000)],
    )


def cross_entropy(classes):
    return Periodic(
        partial(ops.cross_entropy, reduction="none"),
        partial(F.cross_entropy, reduction="none"),
        [samples(classes), torch.tensor([classes - 1, -100, 2])],
    )


def moe_route():
    return Periodic(
        lambda logits: ops.moe_route(logits, 4, normalize=False)[0],
        lambda logits: logits.softmax(-1).topk(4)[0],
        [torch.randperm(PERIOD * 256).view(PERIOD, 256).half() / 128],
    )


def rope(depth, normalises):
    """Each sample has angles of its own. The large tensor is q in one call and k in the other."""
    angles = torch.randn(PERIOD, 5, depth // 2).repeat(1, 1, 2)
    tables = [(table * 64).round().to(torch.int8) for table in (angles.cos(), angles.sin())]  # so they have no gradient

    def function(x, cos, sin, *weights):
        embed = partial(ops.rmsnorm_rope if normalises else ops.rope, layout="BSHD")
        cos, sin = cos / 64, sin / 64
        return embed(x, None, cos, sin, *weights[:1])[0] + embed(x[:, :, :1], x, cos, sin, *weights)[1]

    def reference(x, cos, sin, *weights):
        x = F.rms_norm(x, [depth], weights[0] + weights[1], 1e-5) if normalises else 2 * x
        first, second = x.chunk(2, -1)
        return (x * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]) / 64

    return Periodic(function, reference, [samples(5, 6, depth), *tables], affine(depth) * normalises)


def lora(p):
    def reference(drop, x, residual, a, b):
        return residual + drop(x) @ a.T @ b.T / 64

    return Periodic(
        lambda x, residual, a, b: ops.lora(x, a, b, residual, scale=1 / 64, **DROPOUT | {"p": p}),
        reference if p else partial(reference, lambda x: x),
        [samples(1024), samples(1024)],
        [torch.randn(16, 1024), torch.randn(1024, 16)],
        has_dropout=bool(p),
    )


def cast_together():
    return Periodic(
        lambda small, x: ops.cast_together(small, x, dtype=torch.float32)[1] + small,
        lambda small, x: x + small,
        [samples(1), samples(1001)],
    )


def permute():
    return Periodic(lambda x: ops.permute(x, (0, 3, 1, 2)), lambda x: x.permute(0, 3, 1, 2), [samples(7, 33, 72)])


def attend(q, k, v, bias, drop=lambda x: x):
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5 + bias
    return torch.einsum("bhqk,bkhd->bqhd", drop(logits.softmax(-1)), v)


def attention_with_relative_bias():
    offsets = torch.arange(128) - torch.arange(128)[:, None] + 127
    return Periodic(
        lambda q, k, v, relative: ops.attention(q, k, v, layout="BSHD", relative_bias=relative),
        lambda q, k, v, relative: attend(q, k, v, relative[:, offsets]),
        [samples(128, 2, 64) for _ in "qkv"],
        [torch.randn(2, 255)],
    )


def attention_with_dense_bias():
    return Periodic(
        lambda q, k, v, bias: ops.attention(q, k, v, layout="BSHD", bias=bias, **DROPOUT),
        lambda drop, *tensors: attend(*tensors, drop),
        [*(samples(128, 2, 32) for _ in "qkv"), samples(2, 128, 128)],
        has_dropout=True,
    )


CALLS = {
    "row_norm_resident": partial(layernorm, 4096),
    "row_norm_cluster": partial(layernorm, 32_768),
    "row_norm_streaming": partial(layernorm, 100_003),
    "row_norm_dropout": partial(ln_add_dropout, 1024),
    "bias_gelu": bias_gelu,
    "swiglu": swiglu,
    "bias_dropout_add": bias_dropout_add,
    "mlp": mlp,
    "gated_mlp": gated_mlp,
    "linears": linears,
    "float_experts": float_experts,
    "softmax_resident": partial(softmax, 1000),
    "softmax_streaming": partial(softmax, 200_003),
    "softmax_columns": partial(softmax, 40, 1000),
    "softmax_masked": masked_softmax,
    "group_norm_nchw": partial(group_norm, "NCHW", 32),
    "group_norm_nhwc": partial(group_norm, "NHWC", 32),
    "batch_norm_nchw": partial(batch_norm, "NCHW", 32),
    "batch_norm_short_planes": partial(batch_norm, "NCHW", 7),
    "batch_norm_nhwc": partial(batch_norm, "NHWC", 32),
    "conv_dense": partial(convolution, 1),
    "conv_depthwise": partial(convolution, 64),
    "dense_gemm": dense_gemm,
    "moe_gemm": moe_gemm,
    "fused_experts": fused_experts,
    "ctc": ctc,
    "rnnt": rnnt,
    "cross_entropy": partial(cross_entropy, 50_257),
    "cross_entropy_short_rows": partial(cross_entropy, 21),
    "moe_route": moe_route,
    "rope_resident": partial(rope, 128, normalises=False),
    "rope_any_depth": partial(rope, 70, normalises=False),
    "rmsnorm_rope_resident": partial(rope, 128, normalises=True),
    "rmsnorm_rope_any_depth": partial(rope, 70, normalises=True),
    "lora": partial(lora, 0.0),
    "lora_dropout": partial(lora, DROPOUT["p"]),
    "cast_together": cast_together,
    "permute": permute,
    "attention_relative_bias": attention_with_relative_bias,
    "attention_dense_bias": attention_with_dense_bias,
}
