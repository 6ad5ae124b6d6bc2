"""The convolution in PyTorch's dispatcher, under autocast and under torch.compile."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import lightop.torch as ops

CHANNELS = 8


def channels_last(device, *shape):
    return torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)


def depthwise(x, weight, residual=None, **options):
    return ops.conv2d_bias_act(x, weight, groups=CHANNELS, residual=residual, **options)


@pytest.fixture
def weight(device):
    torch.compiler.reset()
    return torch.randn(CHANNELS, 1, 3, 3, device=device)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.names.append(str(function))
        return function(*arguments, **keywords or {})


def test_opcheck(device, weight):
    x, residual, native = channels_last(device, 2, 8, 9, 7), channels_last(device, 2, 8, 5, 7), torch.ops.lightop
    options = {"stride_h": 2, "same": True, "groups": CHANNELS, "channels_last": True}
    torch.library.opcheck(native.conv2d_bias_act.default, (x, weight, None, residual), options)
    torch.library.opcheck(native.conv2d_pack.default, (weight, 16))
    packed = native.conv2d_pack(weight, 16)
    torch.library.opcheck(native.conv2d_packed.default, (x, packed, None, None), options | {"out_channels": CHANNELS})


def test_the_bare_op_refuses_a_gradient(device, weight):
    x = channels_last(device, 1, 8, 4, 4).requires_grad_()
    y = torch.ops.lightop.conv2d_bias_act(x, weight, None, None, groups=CHANNELS)
    with pytest.raises(RuntimeError, match=r"lightop\.conv2d_bias_act has no gradient"):
        y.sum().backward()


def test_an_accepted_call_is_one_op_without_a_copy(device, weight):
    x = channels_last(device, 2, 8, 5, 6)
    with torch.no_grad(), Recorder() as recorder:
        depthwise(x, weight.requires_grad_(), act="relu")
    assert recorder.names == ["lightop.conv2d_bias_act.default"]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_the_result_keeps_the_layout_of_x(device, weight, layout, requires_grad):
    x = torch.randn(2, 8, 5, 6, device=device).contiguous(memory_format=layout).requires_grad_(requires_grad)
    for residual in (None, channels_last(device, 2, 8, 5, 6), torch.randn(2, 8, 5, 6, device=device)):
        assert depthwise(x, weight, residual, padding=(0, 2, 1, 1)).stride() == x.stride()


@pytest.mark.parametrize(("act", "stock"), [("relu", F.relu), ("softrelu", F.softplus)])
@pytest.mark.parametrize("residual_dtype", [None, torch.bfloat16, torch.float32])
def test_autocast_gives_the_unfused_formulas_dtype(device, weight, act, stock, residual_dtype):
    x = channels_last(device, 2, 8, 5, 6)
    residual = residual_dtype and torch.randn(2, 8, 3, 4, device=device, dtype=residual_dtype)
    with torch.autocast(device, torch.bfloat16):
        want = F.conv2d(x, weight, groups=CHANNELS)
        want = stock(want if residual is None else want + residual)
        torch.testing.assert_close(depthwise(x, weight, residual, act=act), want, rtol=2e-2, atol=5e-2)


@pytest.mark.parametrize("padding", ["same", (0, 1, 2, 1)])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_one_graph_serves_every_size(device, weight, padding, layout):
    graphs = []

    def block(x, weight):
        y = depthwise(x, weight, stride=2, padding=padding, act="leaky_relu", act_param=0.3)
        return depthwise(y, weight, y, padding=1)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g.code) or g)
    for shape in [(2, 8, 11, 14), (5, 8, 20, 9), (3, 8, 12, 12)]:
        x = torch.randn(shape, device=device).contiguous(memory_format=layout)
        torch.testing.assert_close(compiled(x, weight), block(x, weight))
    assert [code.count("ops.lightop.conv2d_bias_act") for code in graphs] == [2 * (layout == torch.channels_last)]


def test_a_compiled_residual_does_not_broadcast(device, weight):
    compiled = torch.compile(depthwise, fullgraph=True, dynamic=True, backend="eager")
    with pytest.raises((ValueError, RuntimeError), match="residual must have"):
        compiled(torch.randn(3, 8, 5, 6, device=device), weight, torch.randn(1, 8, 3, 4, device=device))


def test_inductor_and_export(device):
    layer = ops.nn.Conv2dBiasAct(8, 8, 3, stride=2, groups=CHANNELS, act="silu").to(device).requires_grad_(False)
    x, other = channels_last(device, 2, 8, 9, 11), channels_last(device, 3, 8, 12, 7)
    exported = torch.export.export(layer, (x,), dynamic_shapes=[dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)])
    assert "lightop.conv2d_bias_act" in exported.graph_module.code
    for graph in (exported.module(), torch.compile(layer, fullgraph=True, dynamic=True)):
        for sample in (x, other):
            torch.testing.assert_close(graph(sample), layer(sample), rtol=0, atol=0)


def test_tensors_on_different_devices_are_refused(device, weight):
    with pytest.raises(ValueError, match=r"lightop\.conv2d_bias_act: weight must be on .* got meta"):
        depthwise(torch.ones(1, 8, 4, 4, device=device), weight.to("meta"))
