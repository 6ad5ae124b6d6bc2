"""Runs on each rank, started by test_oneflow_global.py. Global results must equal one process's."""

import itertools
import sys
from pathlib import Path

import numpy as np
import oneflow as flow
import pytest

import lightop.oneflow as ops

sys.path.insert(0, str(Path(__file__).parents[1]))
from harness.arrays import Array
from harness.cases import Result, assert_matches, expected
from harness.specs import SPECS, conv

PLACEMENT = flow.placement("cpu", [0, 1])
BROADCAST, SPLIT = flow.sbp.broadcast, flow.sbp.split
SHAPE = (5, 7, 12)  # odd extents, so the shards are uneven


def distributed(values, sbp=BROADCAST):
    return flow.tensor(np.float32(values)).to_global(PLACEMENT, BROADCAST).to_global(PLACEMENT, sbp)


def axes_kept_split(spec, options):
    if spec.name.startswith("bn_"):
        return ()
    if "num_groups" in options:
        return (0,)
    if spec.name.startswith(("ln_", "rn_")) or spec.name.endswith(
        ("norm", "softmax", "softmax_dropout", "bias_swiglu")
    ):
        return [axis for axis in range(3) if axis != options.get("dim", -1) % 3]
    return (0, 1, 2)


def check_op(spec, axis, form):
    case = spec.case(SHAPE, **form)
    sbp, whole = BROADCAST if axis is None else SPLIT(axis), case.tensors[case.main].shape

    def own_sbp(name, shape):
        """A mask or a bias is split along with x, where it has that axis."""
        own_axis = -1 if axis is None or name in case.updated else axis - 3 + len(shape)
        return SPLIT(own_axis) if own_axis >= 0 and shape[own_axis] == whole[axis] else BROADCAST

    tensors = {
        name: distributed(array.values, own_sbp(name, array.shape)).to(getattr(flow, array.dtype))
        for name, array in case.tensors.items()
    }
    for name in case.wanted:
        tensors[name].requires_grad_()
    outputs = getattr(ops, spec.name)(**tensors, **case.options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if axis is None or axis in axes_kept_split(spec, case.options):
        assert all(output.sbp == (sbp,) for output in outputs), f"{spec} must keep {sbp}"
    sum((o * distributed(g.values, sbp)).sum() for o, g in zip(outputs, case.grads, strict=True)).backward()
    grads = {name: Array(tensors[name].grad.numpy()) for name in case.wanted}
    result = Result(
        [Array(o.numpy()) for o in outputs], grads, {name: Array(tensors[name].numpy()) for name in case.updated}
    )
    assert_matches(result, expected(case), f"{spec} under {sbp}")


def check_convolution(axis, data_format):
    case = conv.CONV.case(conv.Problem(4, 6, 4, 8, 3, 2, "same"), data_format=data_format)
    sbps = {"x": SPLIT(axis), "weight": BROADCAST, "bias": BROADCAST, "residual": SPLIT(0)}
    y = ops.conv2d_bias_act(**{n: distributed(a.values, sbps[n]) for n, a in case.tensors.items()}, **case.options)
    assert_matches(Result([Array(y.numpy())], {}), expected(case), f"a convolution split on axis {axis}")


def check_split_running_statistics_are_refused():
    with pytest.raises(ValueError, match="running_mean is updated in place, so it must be broadcast"):
        ops.bn_relu(distributed(np.ones((4, 2))), distributed(np.ones(2), SPLIT(0)), None, training=True)


class Dropped(flow.nn.Graph):
    def build(self, x):
        return dropped(x)


def dropped(x):
    return ops.rn_add_dropout(x, x * 0, p=0.5, return_sum=True)[1]


def check_drawn_masks():
    for make in (lambda: dropped, Dropped):
        shards = make()(distributed(np.ones((2, 500)), SPLIT(0))).numpy()
        assert 0.4 < (shards[0] == shards[1]).mean() < 0.6, "shards must draw different masks"
        replica = make()(distributed(np.ones((1, 500)))).to_local()
        replicas = replica.to_global(PLACEMENT, SPLIT(0)).numpy()
        assert (replicas[0] == replicas[1]).all(), "replicas must draw the same mask"


class Training(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))

    def build(self, x, target):
        loss = ((self.model(x) - target) ** 2).mean()
        loss.backward()
        return loss


def check_graph_training():
    def losses(prepare, sbp):
        flow.manual_seed(0)
        model = flow.nn.Sequential(flow.nn.Linear(12, 12), flow.nn.LayerNorm(12)).to_global(PLACEMENT, BROADCAST)
        graph, rng = Training(prepare(model)), np.random.default_rng(0)
        x, target = (distributed(rng.standard_normal((6, 12)), sbp) for _ in range(2))
        return [graph(x, target).numpy().item() for _ in range(5)]

    np.testing.assert_allclose(losses(ops.optimize, SPLIT(0)), losses(lambda model: model, BROADCAST), rtol=1e-5)


for each_spec in SPECS.values():
    for each_axis, each_form in itertools.product((0, 1, 2, None), each_spec.forms):
        check_op(each_spec, each_axis, each_form)
for each_axis, each_format in itertools.product((0, 1, 3), ("NHWC", "NCHW")):
    check_convolution(each_axis, each_format)
flow.manual_seed(flow.env.get_rank())  # ranks must agree on a mask even when their generators do not
check_drawn_masks()
check_split_running_statistics_are_refused()
check_graph_training()
print("all checks passed")
