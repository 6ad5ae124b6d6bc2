"""Extents and strides at which a careless kernel would overflow, or step through nothing for hours."""

import faulthandler
import random
import sys

import numpy as np
import pytest

from lightop._core.declaration import DTYPES
from lightop._ops import OPS
from tests.stress.heap_call import HeapCall
from tests.stress.random_calls import Described, Drawn

pytestmark = pytest.mark.cpu
FLOAT32 = DTYPES.index("float32")
VAST = 2**40
NHWC = {"channel_axis": -1}


@pytest.fixture
def make_call(c_abi):
    """Takes each input's shape. It gets its first dtype, and strides of zero."""
    calls = []

    def make(name, attrs, **shapes):
        def described(tensor):
            return (
                Described(DTYPES.index(tensor.dtypes[0]), list(shapes[tensor.name])) if tensor.name in shapes else None
            )

        call = HeapCall(
            random.Random(0), Drawn(OPS[name], list(map(described, OPS[name].inputs)), attrs), c_abi.context()
        )
        for view in filter(None, call.inputs):
            view.strides[: view.rank] = [0] * view.rank
        assert call.infer() == 0, call.error()
        calls.append(call)
        return call

    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)  # nothing gentler stops a kernel
    yield make
    faulthandler.cancel_dump_traceback_later()
    for call in calls:
        call.free()


def results_of(call):
    assert call.size_workspace() == 0, call.error()
    assert call.is_small()
    call.give_memory()
    call.fill(0xFF)
    assert call.run() == 0, call.error()
    return {name: np.frombuffer(held, np.float32).tolist() for name, held in call.memory().items()}


@pytest.mark.parametrize("name", ["layernorm", "softmax", "bias_gelu"])
@pytest.mark.parametrize("shape", [(VAST, 0), (0, VAST)], ids=str)
def test_an_empty_result_takes_no_workspace_and_no_time(make_call, name, shape):
    call = make_call(name, {}, x=shape)
    assert results_of(call) == {}
    assert call.context.workspace_size == 0


def test_the_gradient_of_a_bias_that_is_added_to_no_scores(make_call):
    shapes = {"grad_y": (VAST, 0), "y": (VAST, 0), "bias": ()}
    call = make_call("scale_mask_softmax_dropout_eval_backward", {"grad_bias_dtype": FLOAT32}, **shapes)
    assert results_of(call)["grad_bias"] == [0]


def test_the_gradient_of_a_bias_of_attention_without_positions(make_call):
    shapes = dict.fromkeys(["grad_y", "q", "k", "v", "y"], (1, VAST, 0, 8)) | {"stats": (1, VAST, 0, 2), "bias": ()}
    attrs = {"p": 0.0, "grad_q_dtype": FLOAT32, "grad_bias_dtype": FLOAT32}
    assert results_of(make_call("attention_bhsd_backward", attrs, **shapes))["grad_bias"] == [0]


def test_the_gradient_of_a_bias_beside_the_sinks_of_no_heads(make_call):
    shapes = dict.fromkeys(["grad_y", "q", "k", "v", "y"], (VAST, 0, 2, 8)) | {"stats": (VAST, 0, 2, 2)}
    attrs = {"p": 0.0, "grad_bias_dtype": FLOAT32}
    assert results_of(make_call("attention_bhsd_backward", attrs, **shapes, bias=(), sinks=(0,)))["grad_bias"] == [0]


@pytest.mark.parametrize("wanted", ["grad_k_dtype", "grad_k_weight_dtype"])
def test_the_gradients_of_a_k_that_was_not_saved_are_refused(make_call, wanted):
    shapes = dict.fromkeys(["grad_y_k", "q"], (1, 2, 1, 8)) | dict.fromkeys(["cos", "sin"], (2, 8))
    call = make_call("rmsnorm_rope_bshd_backward", {wanted: FLOAT32}, **shapes)
    assert call.size_workspace() == 1
    assert call.error() == "lightop.rmsnorm_rope_bshd_backward: the gradients of k and k_weight need k"


def test_a_vast_window_of_no_channels_gives_the_bias(make_call):
    shapes = {"x": (1, 1, 1, 0), "weight": (1, 0, 2**24, 2**24), "bias": (1,)}
    results = results_of(make_call("conv2d_bias_act", NHWC | {"same": True}, **shapes))
    assert results["y"] == results["bias"]


def test_the_frames_of_no_samples(make_call):
    shapes = {"logits": (VAST, 0, 3), "targets": (0, 2), "logit_lengths": (0,), "target_lengths": (0,)}
    assert results_of(make_call("loss_ctc", {"blank": 0, "for_backward": True}, **shapes)) == {"loss": [0]}


@pytest.mark.parametrize(
    ("name", "attrs", "shapes"),
    [
        (
            "loss_ctc",
            {"blank": 0},
            {"logits": (2**40, 1, 2), "targets": (1, 2**30), "logit_lengths": (1,), "target_lengths": (1,)},
        ),
        (
            "conv2d_bias_act",
            NHWC | {"same": True},
            {"x": (2**30, 1, 1, 16), "weight": (16, 16, 2**15, 2**15)},
        ),
    ],
    ids=["ctc", "conv"],
)
def test_a_workspace_whose_size_would_wrap_round_is_refused(make_call, name, attrs, shapes):
    call = make_call(name, attrs, **shapes)
    assert call.size_workspace() == 1
    assert call.error() == f"lightop.{name}: these shapes would need a workspace of over 2^62 bytes"


@pytest.mark.parametrize("stride", [2**56, 2**63 - 1, -(2**63)])
def test_a_stride_past_all_memory_is_refused_unless_it_is_never_taken(make_call, stride):
    call = make_call("softmax", {}, x=(2, 4))
    call.inputs[0].strides[0] = stride
    assert call.size_workspace() == 1
    assert call.error() == f"lightop.softmax: x has the impossible stride {stride} on axis 0"

    call = make_call("softmax", {}, x=(1, 4))
    call.inputs[0].strides[0] = call.outputs[0].strides[0] = stride
    assert results_of(call)["y"] == [0.25] * 4
