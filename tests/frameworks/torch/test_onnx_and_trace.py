"""torch.jit.trace and the ONNX exporters record an op's formula, so what they make needs no lightop."""

import onnxruntime
import pytest
import torch

import lightop.torch as ops
from tests.frameworks.torch.transformed import FORMS, FUNCTIONS, LOSSES, assert_near, example_calls

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
warns_of_nothing = pytest.mark.filterwarnings("error::torch.jit.TracerWarning")


class Calls(torch.nn.Module):
    """In evaluation."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls
        self.inputs = tuple(x for call in calls for x in call.inputs)
        for call in calls:
            call.arguments |= {"training": False} if call.formula.takes("training") else {}
        self.eval()

    def forward(self, *inputs):
        given = iter(inputs)
        return tuple(y for call in self.calls for y in call(*(next(given) for _ in call.inputs)))


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.image = torch.nn.Sequential(ops.nn.FuseBatchNormRelu2d(8), ops.nn.GNSilu(2, 8))
        self.projection, self.norm = torch.nn.Linear(8, 48), ops.nn.RMSNorm(16)
        self.weight = torch.nn.Parameter(torch.randn(8, 8, 3, 3) / 8)

    def forward(self, x):
        x = self.image(ops.conv2d_bias_act(x, self.weight, padding=1, act="relu"))
        qkv = self.projection(ops.permute(x.flatten(2), (0, 2, 1)))
        y = ops.fused_self_attention(qkv, 2, layout="BSHD", causal=True, p=0.1, training=self.training)
        return ops.einsum("bsd,bse->bde", self.norm(y), ops.bias_swiglu(y))


def run_onnx(path, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {each.name: x.cpu().numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(y).to(inputs[0].device) for y in session.run(None, feed)]


@pytest.mark.parametrize("make", [*FORMS, *example_calls(*LOSSES, "quantize_per_token", "gemm_w8a8")])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # an integer seed's mask is a constant
def test_a_trace_holds_the_formula(device, make):
    call = make(device)
    traced = torch.jit.trace(lambda *inputs: call(*inputs), call.inputs, check_trace=False)
    assert "lightop::" not in str(traced.graph)
    inputs = [x / 2 for x in call.inputs]
    assert_near(traced(*inputs), call(*inputs))


@pytest.mark.parametrize("dynamo", [False, True])
@warns_of_nothing
def test_every_function_exports(device, dynamo, tmp_path):
    model, path = Calls([each.values[0](device) for each in FUNCTIONS]), tmp_path / "model.onnx"
    # The integer arguments are constants here, and the older exporter cannot fold one that is on a GPU with its own.
    folds = device == "cpu"
    torch.onnx.export(
        model, model.inputs, path, dynamo=dynamo, optimize=False, verbose=False, do_constant_folding=folds
    )
    inputs = [x / 2 for x in model.inputs]
    assert_near(run_onnx(path, inputs), model(*inputs))


@pytest.mark.parametrize("way", ["trace", "torchscript", "dynamo", "program"])
@warns_of_nothing
def test_layers_keep_their_batch_and_size_free(device, way, tmp_path):
    torch.manual_seed(0)
    model, path = Network().to(device).eval(), tmp_path / "model.onnx"
    example, other = torch.randn(2, 8, 4, 4, device=device), torch.randn(3, 8, 5, 4, device=device)
    free = [dict.fromkeys((0, 2), torch.export.Dim.DYNAMIC)]
    if way == "trace":
        torch.jit.trace(model, example).save(path)
        assert_near([torch.jit.load(path)(other)], [model(other)])
        return
    if way == "torchscript":
        torch.onnx.export(
            model, (example,), path, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "n", 2: "h"}}
        )
    elif way == "dynamo":
        with torch.inference_mode():
            torch.onnx.export(model, (example,), path, dynamic_shapes=free, verbose=False)
    else:
        program = torch.export.export(model, (example,), dynamic_shapes=free)
        assert "lightop" in str(program.graph)
        torch.onnx.export(program, (example,), path, verbose=False)
    assert_near(run_onnx(path, [other]), [model(other)])


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_int8_layer_exports(device, dynamo, tmp_path):
    torch.manual_seed(0)
    layer, path = ops.nn.W8A8Linear.from_float(torch.nn.Linear(32, 16)).to(device).eval(), tmp_path / "layer.onnx"
    x = torch.randn(2, 3, 32, device=device)
    torch.onnx.export(layer, (x,), path, dynamo=dynamo, optimize=False, verbose=False)
    assert_near(run_onnx(path, [x]), [layer(x)])


def test_a_trace_in_training_draws_new_masks(device):
    x = torch.ones(256, device=device)
    traced = torch.jit.trace(lambda x: ops.add_dropout(x, x, p=0.5), x, check_trace=False)
    assert set(traced(x).tolist()) == {1, 3}
    assert not torch.equal(traced(x), traced(x))
