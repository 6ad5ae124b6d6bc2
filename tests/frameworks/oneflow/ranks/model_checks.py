"""Runs on each rank, started by test_global.py. Optimised models on global tensors."""

import numpy as np
import oneflow as flow
import pytest

import lightop.oneflow as ops
from tests.models import blocks
from tests.models.blocks import counted_ops, random_tensor, runner, twins

PLACEMENT = flow.placement("cpu", [0, 1])
BROADCAST, SPLIT = flow.sbp.broadcast, flow.sbp.split
MODELS = blocks.user_models(flow)
blocks.fuse_at_any_size(ops, pytest.MonkeyPatch())


def everywhere(value):
    return value.to_global(PLACEMENT, BROADCAST)


def check_training(name, axis, traced):
    """Against the stock model, which has the whole batch unless its batch norms make the split matter."""
    flow.manual_seed(0)
    make, shape, wanted = MODELS[name]
    stock, model = map(everywhere, twins(ops, flow, make))
    whole = everywhere(random_tensor(flow, shape))
    x = whole.to_global(sbp=SPLIT(axis))
    assert runner(flow, model.eval(), traced)(x).sbp == (SPLIT(axis),)
    curves = []
    with counted_ops(ops) as counts:
        for each, given in ((stock, whole if name == "encoder" else x), (model.train(), x)):
            step = blocks.training_step(flow, each, traced)
            curves.append([step(given * 0.5, given).numpy().item() for _ in range(3)])
    assert set(counts) == {op for op in wanted if not op.startswith("bn_")}
    np.testing.assert_allclose(curves[1], curves[0], rtol=1e-4)
    for got, want in zip(model.state_dict().values(), stock.state_dict().values(), strict=True):
        blocks.assert_close(got, want)


def check_masks(traced):
    model = everywhere(ops.optimize(MODELS["encoder"][0](0.5)))
    x = everywhere(flow.ones(2, 50, 8))
    shards = runner(flow, model, traced)(x.to_global(sbp=SPLIT(0))).numpy()
    assert (shards[0] != shards[1]).mean() > 0.9, "shards must draw different masks"
    replicas = runner(flow, model, traced)(x).to_global(sbp=BROADCAST).to_local().to_global(PLACEMENT, SPLIT(0)).numpy()
    assert (replicas[:2] == replicas[2:]).all(), "replicas must draw the same mask"


for each_traced in (False, True):
    for each_name, each_axis in [("encoder", 0), ("encoder", 1), ("residual", 0), ("sequence", 0)]:
        check_training(each_name, each_axis, each_traced)
    flow.manual_seed(flow.env.get_rank())
    check_masks(each_traced)
for each_axis in (0, 1):
    each_x = everywhere(random_tensor(flow, (4, 4, 4))).to_global(sbp=SPLIT(each_axis))
    blocks.check_transposes_cancel_in_training(ops, flow, everywhere, each_x)
print("all checks passed")
