"""Small models on global tensors, spelled with the operators and arguments that LiBai's BERT and mT5 use."""

import oneflow as flow
from oneflow import nn

PLACE = {"placement": flow.placement("cpu", [0]), "sbp": flow.sbp.broadcast}
HEADS, DEPTH = 2, 16
WIDTH = HEADS * DEPTH


def parameter(*shape):
    return nn.Parameter((flow.randn(*shape) * shape[0] ** -0.5).to_global(**PLACE))


class Projection(nn.Module):
    def __init__(self, inputs, outputs, hands_on_bias=False):
        super().__init__()
        self.weight, self.bias = parameter(inputs, outputs), parameter(outputs) if hands_on_bias else None

    def forward(self, x):
        y = flow.matmul(x.to_global(grad_sbp=x.sbp), self.weight)
        return y if self.bias is None else (y, self.bias)


class CheckedNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias, self.extents = parameter(WIDTH), parameter(WIDTH), (WIDTH,)

    def forward(self, x):
        assert x.shape[-len(self.extents) :] == self.extents, "another width"
        first = x.ndim - len(self.extents)
        return flow._C.layer_norm_affine(
            x, self.weight, self.bias, begin_norm_axis=first, begin_params_axis=first, epsilon=1e-5
        )


class BertFeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.rate = Projection(WIDTH, 48, True), Projection(48, WIDTH, True), 0.0

    def forward(self, x, use_cache=False):
        y, bias = self.up(x)
        y, bias = self.down(flow._C.fused_bias_add_gelu(y, bias, axis=y.ndim - 1))
        y = flow._C.fused_bias_add_dropout(y, bias, p=self.rate, axis=y.ndim - 1)
        if use_cache:
            y = (y, x)
        return y


class BertBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = BertFeedForward(), BertFeedForward()
        self.norm1, self.norm2 = CheckedNorm(), CheckedNorm()

    def forward(self, x, use_cache=False):
        y = self.first(self.norm1(x), use_cache=use_cache)
        if use_cache:
            y, _ = y
        x = x + y
        return x + self.second(self.norm2(x))


class T5Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = parameter(WIDTH)

    def forward(self, x):
        return flow._C.rms_layer_norm(x, self.weight, 1e-6)


class BatchFirstAttention(nn.Module):
    def __init__(self, across=False, relative=False):
        super().__init__()
        self.num_heads, self.head_size = HEADS, DEPTH
        self.is_cross_attention, self.has_relative_attention_bias = across, relative
        if across:
            self.query, self.key_value = Projection(WIDTH, WIDTH), Projection(WIDTH, 2 * WIDTH)
        else:
            self.query_key_value = Projection(WIDTH, 3 * WIDTH)
        self.dense, self.table = Projection(WIDTH, WIDTH), parameter(1, HEADS, 8, 8) if relative else None
        self.attention_dropout_prob, self.dropout, self.output_dropout = 0.0, nn.Dropout(0.0), nn.Dropout(0.0)

    def compute_bias(self, queries, keys, placement=None):
        return self.table[:, :, :queries, :keys]

    def forward(
        self,
        hidden_states,
        encoder_states=None,
        attention_mask=None,
        past_key_value=None,
        use_cache=False,
        position_bias=None,
        query_length=None,
    ):
        q, k, v = by_head(self, hidden_states, encoder_states, (0, 2, 1, 3))
        if position_bias is None:
            position_bias = first_bias(self, q, k) + (1 - attention_mask) * -1000
        scores = flow.matmul(q, k, transpose_b=True) + position_bias
        weights = self.dropout(flow.softmax(scores * attention_mask - 10000.0 * (1 - attention_mask), dim=-1))
        y = self.output_dropout(self.dense(flow.matmul(weights, v).transpose(1, 2).flatten(2)))
        return ((y, (k, v)) if use_cache else y), position_bias


class SequenceFirstAttention(BatchFirstAttention):
    def forward(
        self,
        hidden_states,
        encoder_states=None,
        attention_mask=None,
        past_key_value=None,
        use_cache=False,
        position_bias=None,
        query_length=None,
    ):
        q, k, v = by_head(self, hidden_states, encoder_states, (1, 2, 0, 3))
        if position_bias is None:
            position_bias = first_bias(self, q, k)
        scores = (flow.matmul(q, k, transpose_b=True) + position_bias) * attention_mask - 10000.0 * (1 - attention_mask)
        weights = flow._C.dropout(flow.softmax(scores, dim=-1), self.attention_dropout_prob, True)
        return self.output_dropout(self.dense(flow.matmul(weights, v).permute(2, 0, 1, 3).flatten(2))), position_bias


def by_head(layer, x, memory, order):
    def split(packed, count):
        return packed.view(*packed.shape[:2], HEADS, -1).permute(order).chunk(count, -1)

    if layer.is_cross_attention:
        return *split(layer.query(x), 1), *split(layer.key_value(memory), 2)
    return split(layer.query_key_value(x), 3)


def first_bias(layer, q, k):
    if layer.has_relative_attention_bias:
        return layer.compute_bias(q.shape[2], k.shape[2], placement=q.placement)
    return flow.zeros(1, HEADS, q.shape[2], k.shape[2], **PLACE)


class T5Block(nn.Module):
    def __init__(self, attention, relative):
        super().__init__()
        self.own, self.across = attention(relative=relative), attention(across=True)
        self.norm1, self.norm2, self.norm3 = T5Norm(), T5Norm(), T5Norm()
        self.gate, self.up, self.down = Projection(WIDTH, 48), Projection(WIDTH, 48), Projection(48, WIDTH)

    def forward(self, x, memory, mask, memory_mask, bias, memory_bias):
        y, bias = self.own(self.norm1(x), attention_mask=mask, position_bias=bias)
        x = x + y
        y, memory_bias = self.across(self.norm2(x), memory, attention_mask=memory_mask, position_bias=memory_bias)
        x = x + y
        y = self.norm3(x)
        return x + self.down(flow._C.fused_fast_gelu_mul(self.gate(y), self.up(y))), bias, memory_bias


class T5Decoder(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.blocks = nn.ModuleList([T5Block(attention, True), T5Block(attention, False)])

    def forward(self, x, memory, mask, memory_mask):
        bias = memory_bias = None
        for block in self.blocks:
            x, bias, memory_bias = block(x, memory, mask, memory_mask, bias, memory_bias)
        return x


def _layer_norm(x, weight, bias, begin_norm_axis, begin_params_axis, epsilon):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight + bias


# What the stock models need of the operators that have no CPU kernel.
GPU_OPERATORS = {
    "layer_norm_affine": _layer_norm,
    "fused_bias_add_gelu": lambda x, bias, axis: flow._C.gelu(x + bias),
    "fused_bias_add_dropout": lambda x, bias, p, axis: flow._C.dropout(x + bias, p, True),
    "fused_fast_gelu_mul": lambda gate, up: flow._C.fast_gelu(gate) * up,
}
