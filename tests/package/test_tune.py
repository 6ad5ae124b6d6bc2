"""`lightop tune`, and how the core reads its file."""

import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lightop._tools.cli import main
from lightop._tools.tune import choices, tuner
from lightop._tools.tune.convolution import Convolution, Problem, on_trial
from lightop._tools.tune.devices import DEVICES

FIELDS = (
    "batch=2 height=9 width=11 in=24 out=40 out_height=5 out_width=6 kernel_h=3 kernel_w=3 stride_h=2 stride_w=2 "
    "pad_top=1 pad_left=1 dilation_h=1 dilation_w=1 groups=1 lanes=16 residual=1"
)
PROBLEM = Problem.from_key(f"conv cpu any float32 {FIELDS}")
# The baseline sums in an order of its own, so a result's bits tell whether it ran.
RUN_ONCE = f"""
import zlib
from lightop._tools.tune.convolution import *
from lightop._tools.tune.devices import Cpu
convolution = Convolution({PROBLEM!r}, Cpu())
print(zlib.crc32(convolution.fresh_result().tobytes()))
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTOP_TUNING_FILE", str(tmp_path / "tuning.txt"))
    return tmp_path / "tuning.txt"


@pytest.fixture
def convolution():
    return Convolution(PROBLEM, DEVICES["cpu"]())


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def bits_of_a_fresh_process():
    result = python("-c", RUN_ONCE)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_a_key_gives_back_its_problem(convolution):
    assert Problem.from_key(convolution.key) == PROBLEM


def test_the_core_follows_a_choice_and_survives_any_file(path, convolution):
    by_rule = bits_of_a_fresh_process()
    choices.store(path, {convolution.key: "baseline"})
    good, by_baseline = path.read_bytes(), bits_of_a_fresh_process()
    assert by_baseline != by_rule
    for contents, expected in [
        (good + bytes(range(256)), by_baseline),
        (b"\xef\xbb\xbf\r\n" + good.replace(b"\n", b" \r\n").replace(b"\t", b"    "), by_baseline),
        (good[:-4], by_rule),
        (good.ljust(choices.MOST_BYTES), by_baseline),
        (good.ljust(choices.MOST_BYTES + 1), by_rule),
        (b"", by_rule),
        (bytes(range(256)), by_rule),
        (good.replace(b"baseline", b"retired"), by_rule),
        (good.replace(b"tuning 1", b"tuning 2"), by_rule),
        (good.replace(b" cpu ", b" cpu another_"), by_rule),
    ]:
        path.write_bytes(contents)
        assert bits_of_a_fresh_process() == expected
    path.unlink()
    os.mkfifo(path)
    assert bits_of_a_fresh_process() == by_rule


def test_tuning_a_command_is_silent_and_stores_its_problems(path, convolution):
    result = python("-m", "lightop", "tune", "--", sys.executable, "-c", RUN_ONCE.replace("print", "str"))
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert list(choices.read(path)) == [convolution.key]
    assert choices.read(path)[convolution.key] in convolution.tactics[:-1]


def test_quantised_products_are_passed_over():
    lines = f"quant_gemm cuda sm_90 int8 rows=4\nconv cpu any float32 {FIELDS}"
    assert tuner.problems_of_command(["sh", "-c", f'echo "{lines}" > "$LIGHTOP_LIST_PROBLEMS"']) == [PROBLEM]


def test_tuning_one_shape_logs_when_asked(path):
    result = python("-m", "lightop", "tune", "-v", "--input", "1X8X8X16", "--weight", "[16, 1, 3, 3]", "--padding", "1")
    ((key, tactic),) = choices.read(path).items()
    assert f"chose {tactic}" in result.stderr
    assert Problem.from_key(key).fields["groups"] == 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a command"),
        (["--input", "8x8x16", "--weight", "16x1x3x3"], "--input must be four positive extents"),
        (["--input", "1x2x2x16", "--weight", "16x1x3x3"], "kernel must fit"),
        (["--input", "1x8x8x16", "--weight", "7x4x3x3"], "groups must divide the 7 output channels"),
        (["--", "false"], "failed with status 1"),
        (["--", "true"], "nothing to tune"),
    ],
)
def test_bad_requests_get_one_line(path, arguments, message):
    result = python("-m", "lightop", "tune", *arguments)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
    assert not path.exists()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"lightop tuning 2\nnew things", "from a newer lightop"),
        (b"lightop tuning 2\r\nnew things", "from a newer lightop"),
        (b"export PATH=/opt/bin\n", "is not a tuning file"),
        (b"\xff damaged", "is not a tuning file"),
        ("lightop tuning 1\nproblem\tquads\n".encode("utf-16"), "which is UTF-8 text"),
        pytest.param(b"lightop tuning 1".ljust(choices.MOST_BYTES + 1), "is over 4 MB", id="too large"),
    ],
)
def test_another_file_is_left_alone_before_the_command_runs(path, contents, message, capsys):
    path.write_bytes(contents)
    with pytest.raises(SystemExit, match="1"):
        main(["tune", "--", "touch", str(path.with_name("ran"))])
    assert message in capsys.readouterr().err
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(ValueError, match=message):
        choices.store(path, {"problem": "baseline"})
    assert path.read_bytes() == contents


def test_a_full_file_does_not_grow_past_what_ops_read(path):
    choices.store(path, {"p" * (choices.MOST_BYTES - 30): "baseline"})
    full = path.read_bytes()
    with pytest.raises(ValueError, match="would grow past 4 MB"):
        choices.store(path, {"problem": "baseline"})
    assert path.read_bytes() == full


def test_what_is_no_regular_file_is_left_alone(path):
    os.mkfifo(path)
    with pytest.raises(ValueError, match="not a regular file"):
        choices.store(path, {"problem": "baseline"})
    assert path.is_fifo()


@pytest.mark.parametrize(("start", "end"), [(b"", b"\n"), (b"", b"\r\n"), (b"\xef\xbb\xbf\n", b"\r")])
def test_storing_keeps_other_lines_and_the_files_mode(path, start, end):
    others = [b"conv on another\tquads", b"# tuned by Ren\xe9e.", b"conv on a third    pairs "]
    path.write_bytes(start + end.join([b"lightop tuning 1", b"conv here  pairs", *others, b"conv cut sh-"]))
    path.chmod(0o660)
    choices.store(path, {"conv here": "baseline"})
    assert path.read_bytes().split(b"\n") == [
        b"lightop tuning 1",
        *others,
        b"conv cut sh-",
        b"conv here\tbaseline",
        b"",
    ]
    assert choices.read(path) == {"conv on another": "quads", "conv on a third": "pairs", "conv here": "baseline"}
    assert path.stat().st_mode & 0o777 == 0o660


def test_tuners_that_share_a_file_lose_nothing(path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda index: choices.store(path, {f"problem {index}": "baseline"}), range(40)))
    assert len(choices.read(path)) == 40


def test_a_tactic_that_cannot_run_is_skipped(convolution):
    offered = convolution.tactics[:-1]
    convolution.tactics.insert(0, "wgmma_128x128")
    assert tuner.sound_tactics(convolution) == offered


@pytest.mark.parametrize("fault", ["writes nothing", "is wrong"])
def test_a_tactic_that_differs_from_the_baseline_is_rejected(convolution, monkeypatch, caplog, fault):
    """The baseline runs first, so without the poison its result would still be there."""
    runs = []

    def run():
        if not runs or fault == "is wrong":
            Convolution.run(convolution)
        if runs and fault == "is wrong":
            convolution.device.write(convolution.result.data, b"\0\0\x80\x42")
        runs.append(None)

    monkeypatch.setattr(convolution, "run", run)
    with caplog.at_level(logging.WARNING, "lightop.tune"):
        assert tuner.best_tactic(convolution) == "baseline"
    assert caplog.text.count("rejected") == len(convolution.tactics) - 1 > 0


def test_a_trial_ends_with_its_block(convolution):
    with on_trial("absent"), pytest.raises(RuntimeError, match="absent cannot run"):
        convolution.run()
    assert np.isfinite(convolution.fresh_result()).all()
