"""Global tensors over two ranks on loopback, and OneFlow's own RMS norms."""

import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import oneflow as flow
import pytest

import lightop.oneflow as ops
from tests.ops.einsum.problems import published_problems


def run_on_two_ranks(name, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"-m oneflow.distributed.launch --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}".split()
    command = [sys.executable, *launch, Path(__file__).parent / "ranks" / name, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    assert result.stdout.count("all checks passed") == 2


def test_two_ranks():
    run_on_two_ranks("op_checks.py")


def test_optimised_models_on_two_ranks():
    run_on_two_ranks("model_checks.py")


def test_attention_on_two_ranks():
    run_on_two_ranks("attention_checks.py")


def test_einsum_on_two_ranks():
    run_on_two_ranks("einsum_checks.py", "listed")


def test_published_einsums_on_two_ranks():
    published_problems()  # skips here, where pytest can say why
    run_on_two_ranks("einsum_checks.py", "published")


@pytest.mark.filterwarnings("ignore:nn.RMSLayerNorm has been deprecated")
@pytest.mark.parametrize("stock_class", [flow.nn.RMSNorm, flow.nn.RMSLayerNorm])
def test_optimize_swaps_rms_norms(stock_class):
    layer = ops.optimize(stock_class(2, eps=3.5))
    assert [entry.fused for entry in ops.explain(layer)] == [True]
    np.testing.assert_allclose(layer(flow.tensor([[3.0, 4.0]])).numpy(), [[0.75, 1.0]], rtol=1e-6)
