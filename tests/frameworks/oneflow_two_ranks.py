"""Runs on each rank, started by test_oneflow_global.py. Global results must equal one process's."""

import sys
from pathlib import Path

import numpy as np
import oneflow as flow

import lightop.oneflow as ops

sys.path.insert(0, str(Path(__file__).parents[1]))
from harness.arrays import Array
from harness.cases import Result, assert_matches, expected
from harness.specs import SPECS

PLACEMENT = flow.placement("cpu", [0, 1])
BROADCAST, SPLIT = flow.sbp.broadcast, flow.sbp.split
SHAPE = (5, 7, 12)  # odd extents, so the shards are uneven


def distributed(values, sbp=BROADCAST):
    return flow.tensor(np.float32(values)).to_global(PLACEMENT, BROADCAST).to_global(PLACEMENT, sbp)


def check_op(spec, sbp):
    case = spec.case(SHAPE)
    tensors = {
        name: distributed(array.values, sbp if array.shape == SHAPE else BROADCAST).requires_grad_()
        for name, array in case.tensors.items()
    }
    outputs = getattr(ops, spec.name)(**tensors, **case.options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if sbp != SPLIT(2):
        assert all(output.sbp == (sbp,) for output in outputs), "a split along rows must be kept"
    sum((o * distributed(g.values, sbp)).sum() for o, g in zip(outputs, case.grads, strict=True)).backward()
    result = Result([Array(o.numpy()) for o in outputs], {name: Array(t.grad.numpy()) for name, t in tensors.items()})
    assert_matches(result, expected(case), f"{spec} under {sbp}")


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
    for each_sbp in (SPLIT(0), SPLIT(1), SPLIT(2), BROADCAST):
        check_op(each_spec, each_sbp)
flow.manual_seed(flow.env.get_rank())  # ranks must agree on a mask even when their generators do not
check_drawn_masks()
check_graph_training()
print("all checks passed")
