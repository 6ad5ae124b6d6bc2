"""Runs on each rank, started by op_checks.py. Cross-entropy keeps a split of the tokens, or of the vocabulary."""

import functools

import numpy as np
import oneflow as flow

import lightop.oneflow as ops

PLACEMENT = flow.placement("cpu", [0, 1])
BROADCAST, SPLIT = flow.sbp.broadcast, flow.sbp.split
OPTIONS = {"label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.01}


def placed(array, axis):
    return (
        flow.tensor(array)
        .to_global(PLACEMENT, BROADCAST)
        .to_global(PLACEMENT, BROADCAST if axis is None else SPLIT(axis))
    )


def check_function(function, arrays, axes):
    def outcome(tensors):
        leaves, incoming = [t.requires_grad_() for t in tensors if t.is_floating_point()], {}
        for index, leaf in enumerate(leaves):
            leaf.register_hook(lambda grad, index=index: (incoming.setdefault(index, grad), None)[1])
        loss = function(*tensors)
        (loss * loss).sum().backward()
        for index, leaf in enumerate(leaves):
            assert leaf.is_local or leaf.sbp == (BROADCAST,) or incoming[index].sbp == leaf.sbp, (axes, index)
        return [tensor.numpy() for tensor in (loss, *(leaf.grad for leaf in leaves))]

    for got, wanted in zip(
        outcome(list(map(placed, arrays, axes))), outcome(list(map(flow.tensor, arrays))), strict=True
    ):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max(), err_msg=f"{function} {axes}")


class Training(flow.nn.Graph):
    def __init__(self, head):
        super().__init__()
        self.head = head
        self.add_optimizer(flow.optim.SGD(head.parameters(), lr=0.5))

    def build(self, x, targets):
        loss = self.head(x, targets)
        loss.backward()
        return loss


class Head(flow.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = flow.nn.Parameter(weight)

    def forward(self, x, targets):
        return ops.linear_cross_entropy(x, self.weight, targets, **OPTIONS)


def check_cross_entropy():
    rng = np.random.default_rng(0)
    logits, x, weight, bias = (rng.standard_normal(s, np.float32) for s in [(5, 7, 13), (5, 7, 4), (13, 4), (13,)])
    targets = np.where(np.arange(7) == 3, -100, rng.integers(0, 13, (5, 7)))
    for reduction in ("none", "sum", "mean"):
        plain = functools.partial(ops.cross_entropy, reduction=reduction, **OPTIONS)
        linear = functools.partial(ops.linear_cross_entropy, reduction=reduction, max_extra_bytes=400, **OPTIONS)
        check_function(plain, (logits, targets), (0, 0))
        check_function(plain, (logits, targets), (2, None))
        check_function(linear, (x, weight, targets, bias), (0, None, 0, None))
        check_function(linear, (x, weight, targets, bias), (None, 0, None, 0))

    def losses(axis):
        graph = Training(Head(placed(weight[:12], axis)))
        return [graph(placed(x[0], None), placed(targets[0] % 12, None)).numpy().item() for _ in range(3)]

    whole = losses(None)
    assert whole[-1] < whole[0]
    np.testing.assert_allclose(losses(0), whole, rtol=1e-5)
