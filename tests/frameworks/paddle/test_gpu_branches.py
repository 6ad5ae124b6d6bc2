"""The adapter's code for a GPU, as far as a CPU build of Paddle can run it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

import lightop.paddle
from lightop._builder.adapter import find_compiler, package_folder
from lightop._builder.adapter.recipes import paddle_recipe
from lightop._core import abi

pytestmark = pytest.mark.usefixtures("seeded_paddle_on_cpu")

# The stand-in replaces parts of Paddle and of the core, so it needs a process of its own.
WITH_STAND_IN = """
import ctypes, struct, sys
import paddle
stand_in = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
import lightop.paddle
for places in sys.argv[2:]:
    report = ctypes.create_string_buffer(24)
    stand_in.run_rmsnorm(places.encode(), report)
    print(*struct.unpack("5if", report))
"""


def test_host_tensors_are_sent_to_the_threads_own_stream_and_memory(tmp_path):
    recipe, library = paddle_recipe(package_folder("paddle")), tmp_path / "stand_in.so"
    flags = [*recipe.flags, "-fvisibility=default", f"-I{abi.LIBRARY_FOLDER}"]
    flags += [f"-isystem{path}" for path in recipe.include_folders]
    links = [flag for path in recipe.libraries for flag in (f"-L{path.parent}", f"-l:{path.name}")]
    source = Path(__file__).with_name("gpu_places_stand_in.cpp")
    subprocess.run([*find_compiler(), "-shared", "-fPIC", *flags, source, "-o", library, *links], check=True)

    waits = {"gg": 0, "gc": 0, "cg": 0, "gp": 1, "pg": 1}  # only pinned memory is read after the copy returns
    lines = subprocess.check_output([sys.executable, "-c", WITH_STAND_IN, library, *waits], text=True).splitlines()
    assert lines == [f"1 1 4 4 {count} 7.0" for count in waits.values()]


def test_the_teller_takes_pinned_memory_for_the_gpus():
    assert abi.device_kind("Place(gpu_pinned)") == "cuda"


def two_masks(x):
    return paddle.stack([lightop.paddle.add_dropout(x, x, p=0.5) for _ in range(2)])


def test_under_a_cuda_graph_seeds_come_from_dropout(monkeypatch):
    monkeypatch.setattr(paddle.base.core, "is_cuda_graph_capturing", lambda: True)
    monkeypatch.delattr(paddle._C_ops, "randint")
    x = paddle.ones([256])
    seeds = np.stack([lightop.paddle._backend.draw_seed(x).numpy() for _ in range(200)])
    ones = (seeds[..., None] >> np.arange(1, 32) & 1).mean(0)
    assert np.abs(ones - 0.5).max() < 0.15
    assert len(np.unique(seeds)) == seeds.size

    masks = []
    for _ in range(2):
        paddle.seed(1)
        masks.append(two_masks(x).numpy())
    np.testing.assert_array_equal(*masks)


def test_a_gpu_program_draws_its_seeds_by_dropout(monkeypatch):
    function = paddle.jit.to_static(two_masks, input_spec=[paddle.static.InputSpec([256])], full_graph=True)
    with monkeypatch.context() as patch:
        patch.setattr(paddle, "get_device", lambda: "gpu:0")
        names = [op.name() for op in function.concrete_program.main_program.global_block().ops]
    assert (names.count("pd_op.dropout"), names.count("pd_op.randint")) == (2, 0)
    masks = np.concatenate([function(paddle.ones([256])).numpy() for _ in range(2)])
    assert len(np.unique(masks, axis=0)) == 4
