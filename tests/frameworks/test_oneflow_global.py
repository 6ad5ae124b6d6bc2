"""Global tensors over two ranks on loopback, and OneFlow's own RMS norms."""

import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import oneflow as flow
import pytest

import lightop.oneflow as ops


@pytest.mark.parametrize("name", ["oneflow_two_ranks.py", "oneflow_attention_two_ranks.py"])
def test_two_ranks(name):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"-m oneflow.distributed.launch --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}".split()
    script = Path(__file__).with_name(name)
    result = subprocess.run([sys.executable, *launch, script], capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    assert result.stdout.count("all checks passed") == 2


@pytest.mark.filterwarnings("ignore:nn.RMSLayerNorm has been deprecated")
@pytest.mark.parametrize("stock_class", [flow.nn.RMSNorm, flow.nn.RMSLayerNorm])
def test_optimize_swaps_rms_norms(stock_class):
    layer = ops.optimize(stock_class(2, eps=3.5))
    assert type(layer) is ops.nn.RMSNorm
    np.testing.assert_allclose(layer(flow.tensor([[3.0, 4.0]])).numpy(), [[0.75, 1.0]], rtol=1e-6)
