"""DTensor, DDP, FSDP2 and tensor parallelism, over CPU ranks on loopback, and one rank of NCCL."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import lightop.torch  # noqa: F401  # compiles the adapter before the ranks' clocks start


def run_on_ranks(count, folder):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    logs, ranks = [folder / f"rank{rank}.log" for rank in range(count)], []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, Path(__file__).with_name("ranks"), str(rank), str(count), folder / "store"]
            with log.open("w") as output:
                ranks.append(subprocess.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT))
        codes = [rank.wait(timeout=900) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    outputs = [log.read_text() for log in logs]
    assert codes == [0] * count, "\n".join(output[-4000:] for output in outputs)
    assert all("all checks passed" in output for output in outputs)


def test_two_ranks(tmp_path):
    run_on_ranks(2, tmp_path)


@pytest.mark.cuda
def test_one_rank_on_a_gpu(device, tmp_path):
    run_on_ranks(1, tmp_path)


@pytest.mark.full
def test_two_by_two_ranks(tmp_path):
    run_on_ranks(4, tmp_path)


def test_plain_tensors_need_nothing_distributed():
    script = """
import sys, torch
sys.modules["torch.distributed.tensor"] = None  # importing it now fails, as in a build without it
import lightop.torch as ops
x = torch.ones(2, 3)
assert ops.add_dropout(x, x, p=0).sum() == 12  # the integer takes the path that looks for DTensors
assert ops.einsum("ij->", x) == 6
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
