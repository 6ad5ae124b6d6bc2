"""Random graphs, against dygraph."""

import pytest

from tests.frameworks.paddle.inference import random_graphs

pytestmark = pytest.mark.usefixtures("seeded_paddle_on_cpu")


@pytest.mark.parametrize("seed", range(180))
@pytest.mark.sampled(2)
def test_a_random_graph(tmp_path, seed):
    assert random_graphs.check(seed, tmp_path) == "dygraph"
