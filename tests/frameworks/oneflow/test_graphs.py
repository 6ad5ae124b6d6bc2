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
