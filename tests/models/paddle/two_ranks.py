"""Runs on each rank, started by test_optimize.py. Optimised models under DataParallel."""

import paddle
import paddle.distributed as dist
import pytest

import lightop.paddle as ops
from tests.models import blocks
from tests.models.blocks import assert_close, counted_ops, random_tensor, training_step, twins

dist.init_parallel_env()
blocks.fuse_at_any_size(ops, pytest.MonkeyPatch())
OWN_HALF = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)


def check_training(make, shape, stock_is_parallel):
    paddle.seed(0)
    (stock, model), x = twins(ops, paddle, make), random_tensor(paddle, shape)
    stock_x = x[OWN_HALF] if stock_is_parallel else x
    stock_step = training_step(paddle, paddle.DataParallel(stock) if stock_is_parallel else stock, False)
    step = training_step(paddle, paddle.DataParallel(model), False)
    with counted_ops(ops) as counts:
        for _ in range(5):
            stock_step(stock_x * 0.5, stock_x), step(x[OWN_HALF] * 0.5, x[OWN_HALF])
    assert counts
    for got, want in zip(model.state_dict().values(), stock.state_dict().values(), strict=True):
        assert_close(got, want)


def masks_agree(seed):
    layer = paddle.DataParallel(ops.optimize(paddle.nn.TransformerEncoderLayer(16, 2, 32, 0.5, act_dropout=0.0)))
    paddle.seed(seed)
    results = []
    dist.all_gather(results, layer(random_tensor(paddle, (2, 5, 16))).detach())
    return bool((results[0] == results[1]).all())


check_training(lambda: paddle.nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu"), (4, 5, 16), False)
for name in ("residual", "sequence"):  # each rank has its own batch statistics
    check_training(*blocks.user_models(paddle)[name][:2], True)
assert masks_agree(0)
assert not masks_agree(dist.get_rank())
print("all checks passed")
