"""These run on the later release. OneFlow stores no ops, so only callers must go on working."""

import numpy as np
import oneflow as flow
import pytest

import lightop.oneflow
from lightop.oneflow._backend import call

MINUS = 5
X = np.random.default_rng(0).standard_normal((4, 6), np.float32)


class Graph(flow.nn.Graph):
    def __init__(self, module, optimizer=None):
        super().__init__()
        self.module = module
        if optimizer:
            self.add_optimizer(optimizer)

    def build(self, *inputs):
        result = self.module(*inputs)
        if self.training:
            result.backward()
        return result


class Loss(flow.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.x, self.weight, self.bias, self.shift = (flow.nn.Parameter(flow.tensor(values)) for values in (X, *X[:3]))
        self.register_buffer("count", flow.zeros(1))

    def forward(self):
        return self.function(self.x, self.weight, self.bias, self.shift, self.count).sin().sum()


def after_a_step(function, in_graph=False):
    module = Loss(function)
    optimizer = flow.optim.SGD(module.parameters(), lr=1.0)
    if in_graph:
        Graph(module, optimizer)()
    else:
        module().backward()
        optimizer.step()
    return np.vstack([parameter.numpy() for parameter in module.parameters()]), module.count.item()


def assert_same_step(function, expected, in_graph, count=0):
    parameters, counted = after_a_step(function, in_graph)
    np.testing.assert_allclose(parameters, after_a_step(expected)[0], rtol=0, atol=1e-5)
    assert counted == count


def normalised(x):
    centred = x - x.mean(1, keepdim=True)
    return centred / (centred.square().mean(1, keepdim=True) + 0.25).sqrt()


MODES = pytest.mark.parametrize("in_graph", [False, True])


@MODES
def test_callers_that_know_nothing_new(in_graph):
    assert_same_step(
        lambda x, weight, bias, shift, _: lightop.oneflow.layernorm(x, weight, bias, eps=0.25) + shift,
        lambda x, weight, bias, shift, _: normalised(x) * weight + bias + shift,
        in_graph,
    )


@MODES
def test_new_arguments(in_graph):
    assert_same_step(
        lambda x, weight, bias, shift, _: call("layernorm", x, weight, bias, 0.25, None, shift, 2.0, MINUS)[0],
        lambda x, weight, bias, shift, _: normalised(x) * (weight + 2) + bias - shift,
        in_graph,
    )


def test_an_enum_is_checked():
    with pytest.raises(ValueError, match=r"sign must be 0 \(plus\) or 5 \(minus\), got 1"):
        call("layernorm", flow.tensor(X), None, None, 0.25, None, None, 0.0, 1)


@MODES
def test_many_arguments(in_graph):
    assert_same_step(
        lambda x, weight, bias, shift, count: call(
            "crowd", *[None] * 34, x * weight + bias * shift, count, *range(17), 0.5
        )[-1],
        lambda x, weight, bias, shift, _: (x * weight + bias * shift) * 0.5,
        in_graph,
        count=1,
    )


class Decoder(flow.nn.Module):
    def __init__(self, step, dtype=flow.float32):
        super().__init__()
        self.step = step
        self.register_buffer("cache", flow.ones(1, 3, 1).to(dtype))

    def forward(self, x):
        return self.step(self.cache, x)


def write_between_reads(cache, x):
    before = cache.double()
    assert call("write_cache", cache, x.to(cache.dtype), 1) == ()
    return flow.cat([before, cache.double()]).squeeze(2)


def write_alone(cache, x):
    call("write_cache", cache, x, 2)
    return x


@MODES
@pytest.mark.parametrize("dtype", [flow.float32, flow.float16, flow.int8], ids=str)
def test_a_cache_is_written_in_order(in_graph, dtype):
    module = Decoder(write_between_reads, dtype)
    decoder = Graph(module) if in_graph else module
    assert decoder(flow.full((1, 1, 1), 2.0)).tolist() == [[1, 1, 1], [1, 2, 1]]
    assert decoder(flow.full((1, 1, 1), 4.0)).tolist() == [[1, 2, 1], [1, 4, 1]]
    assert module.cache.double().flatten().tolist() == [1, 4, 1]


def test_a_graph_keeps_a_write_that_nothing_reads():
    module = Decoder(write_alone)
    Graph(module)(flow.full((1, 1, 1), 2.0))
    assert module.cache.flatten().tolist() == [1, 1, 2]


@pytest.mark.parametrize(
    "step",
    [
        lambda cache, x: write_alone(cache, write_alone(cache, x)),
        lambda cache, x: write_alone(cache[:, :, :1] + 1, x),
    ],
)
def test_a_graph_refuses_a_write_that_would_be_lost(step):
    with pytest.raises(ValueError, match="in a graph it must be a whole buffer that no earlier op has updated"):
        Graph(Decoder(step))(flow.ones(1, 1, 1))
    Graph(flow.nn.ReLU())(flow.ones(1))  # as docs/oneflow.md advises after an error


def test_a_view_is_written_where_it_lies():
    cache, rows = flow.ones(5, 2, 6), np.arange(12.0, dtype=np.float32).reshape(2, 3, 2)
    call("write_cache", cache.transpose(0, 1)[:, 1:, ::2], flow.tensor(rows).transpose(1, 2), 1)
    expected = np.ones([5, 2, 6])
    expected.transpose(1, 0, 2)[:, 2:4, ::2] = rows.transpose(0, 2, 1)
    np.testing.assert_array_equal(cache.numpy(), expected)


def test_a_cache_past_2_to_the_31():
    cache = flow.empty(2, 1 << 28, 9, dtype=flow.int8)  # of which two pages are touched
    call("write_cache", cache[..., ::2], flow.full((2, 1, 5), 7, dtype=flow.int8), (1 << 28) - 1)
    assert cache.numpy()[:, -1, ::2].tolist() == [[7] * 5] * 2


def test_a_write_that_would_lose_a_gradient_is_refused():
    with pytest.raises(RuntimeError, match="write_cache has no gradient and writes in place"):
        call("write_cache", flow.ones(1, 2, 3), flow.ones(1, 1, 3, requires_grad=True))


@pytest.mark.parametrize("index", [0, 3])
def test_a_workspace_is_sized_for_the_tensors_device(index):
    assert call("sized_for", flow.ones(1, device=f"cpu:{index}"))[0].item() == index
