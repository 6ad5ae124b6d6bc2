import oneflow as flow
import pytest

import lightop.oneflow
from tests.drivers.oneflow_driver import run_graph

CONSTANTS = 30


class Shifted(flow.nn.Graph):
    """With so many constants, some take the addresses of an earlier graph's."""

    def __init__(self, weight):
        super().__init__()
        self.constants = [weight, *(flow.ones(4) for _ in range(CONSTANTS))]

    def build(self, x):
        weight, *ones = self.constants
        for one in ones:
            x = x * one + flow.ones(4)
        return x + lightop.oneflow.rmsnorm(x, weight)


def test_a_graph_builds_after_one_that_was_refused():
    for _ in range(5):
        with pytest.raises(ValueError, match="weight must have shape"):
            run_graph(Shifted(flow.ones(5)), flow.ones(2, 4))
        y = run_graph(Shifted(flow.ones(4)), flow.ones(2, 4))
        assert y.numpy() == pytest.approx(CONSTANTS + 2)


class Training(flow.nn.Graph):
    def __init__(self, norm, micro_batches):
        super().__init__()
        self.norm = norm
        self.add_optimizer(flow.optim.SGD(norm.parameters(), lr=0.0))
        self.config.set_gradient_accumulation_steps(micro_batches)

    def build(self, x):
        self.norm(x).sum().backward()
        return self.norm.running_mean * 2


@pytest.mark.parametrize("means", [[2], [2, 3]])
def test_running_statistics_are_read_as_updated(means):
    norm = lightop.oneflow.nn.FuseBatchNormRelu1d(1, momentum=0.5)
    doubled = run_graph(Training(norm, micro_batches=len(means)), flow.full((4, 1), 4.0))
    assert ((doubled / 2).tolist(), norm.running_mean.item()) == (means, means[-1])
