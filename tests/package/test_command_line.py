import csv
import os
import subprocess
import sys

import pytest

import lightop
from lightop._ops import FORMULAS, HOME_OF
from lightop._tools import info
from lightop._tools.bench import report, runner
from lightop._tools.bench.contests import op_contest
from lightop._tools.bench.host import Host, make_host
from lightop._tools.cli import main, parse_shapes


def run(*arguments, **environment):
    command = [sys.executable, "-m", "lightop", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)


def test_importing_lightop_imports_no_framework():
    script = "import sys, lightop; lightop.teller; print(*{'torch', 'paddle', 'oneflow', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_info_names_the_problem_and_the_cure(tmp_path):
    (tmp_path / "oneflow").mkdir()
    (tmp_path / "oneflow" / "__init__.py").write_text("raise ImportError('libcudnn.so.8: cannot open')")
    search_path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    result = run("info", CXX="no-such-compiler", PYTHONPATH=search_path)
    lines = dict(line.split(maxsplit=1) for line in result.stdout.splitlines())
    assert result.returncode == 1
    assert lines["lightop"].startswith(lightop.__version__)
    assert lines["compiler"].startswith("PROBLEM: lightop needs a C++ compiler")
    assert lines["oneflow"].startswith("PROBLEM: libcudnn.so.8")
    assert 'pip install ".[oneflow]"' in lines["oneflow"]


@pytest.mark.cpu
def test_info_does_not_miss_a_compiler_once_the_adapters_are_built(eager_framework, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(info, "FRAMEWORKS", [eager_framework.framework])
    main(["info"])
    assert "not found, and not needed" in capsys.readouterr().out


def test_build(eager_framework):
    result = run("build", eager_framework.framework)
    assert result.returncode == 0, result.stderr
    assert "the adapter is ready" in result.stdout


def test_bench(eager_framework, tmp_path):
    where = ["--framework", eager_framework.framework, "--device", eager_framework.device, "--dtype", "float32"]
    ops = [
        "ln_add_dropout_bias",
        "ln_droppath",
        "rmsnorm",
        "bias_swiglu",
        "scale_mask_softmax_dropout",
        "celu_gn",
        "bn_act",
        "conv2d_bias_act",
    ]
    result = run("bench", *ops, "--shape", "4x6x3x32", *where, "--peers", "eager", "--csv", tmp_path / "rows.csv")
    assert result.returncode == 0, result.stderr
    assert "max error" in result.stdout
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert [(row["op"], row["contender"]) for row in rows] == [(op, c) for op in ops for c in ("lightop", "eager")]
    assert all(0 < float(row["max_error"]) < 1e-5 and float(row["wall_us"]) > 0 for row in rows)


def untimed_rows(driver, op, shape):
    host = make_host(driver.framework, driver.device)
    host.wall_seconds = lambda steps, *_: [float(step() is not None) for step in steps]
    host.bytes_per_second = 1e6  # so that a floor's microseconds are its bytes
    return runner.measure(host, op_contest(host, op, shape, "float32", ["eager"]))


@pytest.mark.cpu
@pytest.mark.parametrize("op", [op for op in FORMULAS if "quant_gemm" in HOME_OF[op]])
def test_bench_of_the_quantised_ops(eager_framework, op):
    ours, peer = untimed_rows(eager_framework, op, (7, 160, 24))
    # A quotient near a tie may round either way.
    assert max(ours.max_error, peer.max_error) < (0.008 if op.endswith(("quantize_per_token", "_quantize")) else 1e-5)
    assert ours.floor_us > 0


@pytest.mark.parametrize(
    ("op", "tensors", "vectors"),
    [("layernorm", 5, 6), ("rn_add_dropout", 8, 3), ("bias_swiglu", 4, 3), ("droppath", 4, 0)],
)
def test_the_floor(eager_framework, op, tensors, vectors):
    assert untimed_rows(eager_framework, op, (6, 10))[0].floor_us == 4 * (tensors * 60 + vectors * 10)


@pytest.mark.parametrize(
    ("op", "shape"),
    [("loss_ctc", (12, 3, 7)), ("loss_ctc", (8, 9)), ("loss_rnnt", (2, 5, 4, 7)), ("loss_rnnt", (8, 9))],
)
def test_bench_of_the_losses(eager_framework, op, shape):
    ours, peer = untimed_rows(eager_framework, op, shape)
    assert 0 < ours.max_error < 1e-5
    assert peer.max_error < 1e-4


def test_a_shape_alone_times_the_ops_that_take_it(eager_framework, monkeypatch):
    timed = []
    monkeypatch.setattr(runner, "measure", lambda host, contest, *options: timed.append(contest.op))
    monkeypatch.setattr(report, "table", lambda *arguments: "")
    assert main(["bench", "--shape", "8x64", "--framework", eager_framework.framework]) == 0
    on_heads = {"attention", "attention_varlen", "fused_self_attention", "rope", "rmsnorm_rope"}
    assert set(FORMULAS) - set(timed) == {*on_heads, "conv2d_bias_act", "einsum", "linear_cross_entropy"}


@pytest.mark.cpu
@pytest.mark.parametrize("shape", ["2x4x8x16", "8x128x32"])
def test_lightop_alone_is_timed_in_a_dtype_that_the_framework_lacks(eager_framework, shape, tmp_path, monkeypatch):
    monkeypatch.setattr(Host, "wall_seconds", lambda host, steps, *_: [1.0 for step in steps])
    monkeypatch.setattr(Host, "bytes_per_second", 1.0)
    where = ["--framework", eager_framework.framework, "--device", "cpu", "--csv", str(tmp_path / "rows.csv")]
    assert main(["bench", "--shape", shape, "--dtype", "bfloat16", "--peers", "none", *where]) == 0
    errors = [float(row["max_error"]) for row in csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())]
    assert len(errors) > 25
    assert all(error <= 4 * 2.0**-8 for error in errors)


def test_shapes():
    assert parse_shapes(["8x512", "4,96", "7"]) == [(8, 512), (4, 96), (7,)]
    assert parse_shapes(["8", "512"]) == [(8, 512)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench layer_norm", "there is no op 'layer_norm'; choose from attention"),
        ("bench --shape 4x0", "a shape must be positive extents"),
        ("bench --shape 4xx8", "a shape must be positive extents"),
        ("bench groupnorm --shape 64", "groupnorm needs a shape of at least 2 axes, got 64"),
        ("bench gemm_w8a8 --shape 2x3x4x5", "gemm_w8a8 needs a shape of at most 3 axes, got 2x3x4x5"),
        ("bench softmax --peers eager,triton", "there is no peer 'triton'"),
        ("bench --threads 0", "--threads must be at least 1"),
        ("bench --csv /no/such/folder/rows.csv", "its folder does not exist"),
        ("build jax", "there is no framework 'jax'"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(arguments.split())
    assert message in capsys.readouterr().err
