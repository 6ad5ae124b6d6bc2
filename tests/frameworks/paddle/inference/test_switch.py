"""The switch, on whole models and in each way that a predictor is made."""

import contextlib
import inspect
import runpy
import shutil
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.nn import functional as F

import lightop.paddle
from lightop import teller
from lightop._tools.cli import main as command_line
from tests import ROOT
from tests.frameworks.paddle.inference.predictors import (
    Net,
    assert_close,
    batch_norm,
    check,
    configure,
    conv,
    eagerly,
    export,
    optimised,
    predict,
    random,
    run_python,
)

BENCHMARK = runpy.run_path(str(ROOT / "benchmarks" / "paddle_models.py"))
STORED = ROOT / "tests" / "stored" / "paddle_optimised"
ON_CPU = {"dtype": "float32", "device": "cpu"}
create_predictor = paddle.inference.create_predictor


pytestmark = pytest.mark.usefixtures("seeded_paddle_on_cpu")


@pytest.mark.parametrize("name", BENCHMARK["MODELS"])
def test_models_match_the_stock_predictor(tmp_path, name):
    side = 64 if name == "shufflenet_v2" else None  # Paddle cannot export it for any image size
    prefix = BENCHMARK["export"](name, tmp_path, side)
    images = [random(1, 3, 64, 64), random(2, 3, 64, side or 96)]
    stock = create_predictor(configure(prefix, onednn=False))
    expected = [predict(stock, x) for x in images]
    for onednn in (True, False):
        predictor, ops = optimised(prefix, onednn)
        for x, wanted in zip(images, expected, strict=True):
            assert_close(predict(predictor, x), wanted)
        assert ops["transpose"] <= 2
        assert [op for op in ops if "conv2d" in op or "batch_norm" in op] == ["conv2d_packed"]


def small_net():
    """It gives rise to every kind of op that a saved optimised model can hold for an image."""

    def body(net, x):
        y = F.hardswish(net.norm(net.first(x)))
        y = F.relu(net.depthwise(y) + y)
        y = y * F.hardsigmoid(net.point(F.adaptive_avg_pool2d(y, 1)))
        y = F.interpolate(F.channel_shuffle(F.max_pool2d(y, 2), 2), scale_factor=2)
        return net.last(paddle.concat(paddle.split(y, 2, 1)[::-1], 1))

    layers = {"first": conv(3, 20), "depthwise": conv(20, 20, groups=20), "point": conv(20, 20, 1)}
    return Net(body, **layers, norm=batch_norm(20), last=paddle.nn.Conv2DTranspose(20, 2, 2, 2))


@pytest.fixture
def small(tmp_path):
    """A saved model, an input and its outputs."""
    net, x = small_net(), random(2, 3, 6, 8)
    expected = eagerly(net, x)
    return export(net, tmp_path / "model", [None, 3, None, None]), x, expected


def assert_clones_agree(predictor, x, expected):
    def work(clone, sample):
        for _ in range(20):
            assert_close(predict(clone, x[sample : sample + 1]), [y[sample : sample + 1] for y in expected])

    clones = [predictor, predictor.clone(), predictor.clone().clone()]
    with ThreadPoolExecutor(len(clones)) as threads:
        list(threads.map(work, clones, [0, 1, 0]))


@pytest.mark.parametrize("onednn", [True, False])
def test_clones_across_threads(small, onednn):
    prefix, x, expected = small
    config = configure(prefix, onednn)
    config.set_cpu_math_library_num_threads(2)
    lightop.paddle.enable(config)
    assert_clones_agree(create_predictor(config), x, expected)


def test_results_that_are_kept_are_not_reused(tmp_path):
    net = Net(lambda net, x: F.max_pool2d(net.conv(x), 2, data_format="NHWC"), conv=conv(data_format="NHWC"))
    images = [random(1, side, side, 8) for side in (128, 128, 112, 160, 128)]  # large enough to be recycled
    expected = [eagerly(net, x)[0] for x in images]
    predictor, _ = optimised(export(net, tmp_path / "model", [1, None, None, 8]))
    kept = [predictor.run([paddle.to_tensor(x)])[0] for x in images]
    assert_close([y.numpy() for y in kept], expected)


def test_a_legacy_model(tmp_path):
    script = f"""
import runpy, pathlib, numpy, paddle
folder, tests = pathlib.Path({str(tmp_path)!r}), runpy.run_path({__file__!r})
net, x = tests["small_net"](), tests["random"](2, 3, 6, 8)
numpy.savez(folder / "small.npz", x, *tests["eagerly"](net, x))
tests["export"](net, folder / "small", [None, 3, None, None])
tests["BENCHMARK"]["export"]("shufflenet_v2", folder, 64)
"""
    run_python("-c", script, FLAGS_enable_pir_api="0")
    small, *small_outputs = np.load(tmp_path / "small.npz").values()
    image = random(2, 3, 64, 64)
    stock = predict(create_predictor(configure(tmp_path / "shufflenet_v2", False, ".pdmodel")), image)
    for name, x, expected, convolutions in [("small", small, small_outputs, 4), ("shufflenet_v2", image, stock, 56)]:
        for onednn in (True, False):
            predictor, ops = optimised(tmp_path / name, onednn, ".pdmodel")
            assert_close(predict(predictor, x), expected)
            assert ops["conv2d_packed"] == convolutions
            assert ops["transpose"] <= 2
    config = configure(tmp_path / "small", suffix=".pdmodel")
    lightop.paddle.enable(config)
    assert_clones_agree(create_predictor(config), small, small_outputs)


@pytest.mark.parametrize("onednn", [True, False])
def test_saving_and_loading_the_optimised_model(small, onednn):
    prefix, x, expected = small
    optimised(prefix, onednn)
    Path(f"{prefix}.pdiparams").write_bytes(b"")  # only the saved files may be read from here on
    cached, by_name, again = configure(prefix, onednn), *(configure(prefix.parent / "_optimized", onednn) for _ in "ab")
    cached.use_optimized_model(True)
    lightop.paddle.enable(again)
    for config in (cached, by_name, again):
        assert_close(predict(create_predictor(config), x), expected)


def test_a_model_optimised_by_an_earlier_release():
    x, *expected = np.load(f"{STORED}.npz").values()
    assert_close(predict(create_predictor(configure(STORED)), x), expected)


def test_a_later_packed_format_is_refused(tmp_path):
    program = Path(f"{STORED}.json").read_text()
    version = '"D":{}}},"N":"pack_version"'
    assert version.format(1) in program
    (tmp_path / "later.json").write_text(program.replace(version.format(1), version.format(2)))
    shutil.copy(f"{STORED}.pdiparams", tmp_path / "later.pdiparams")
    with pytest.raises(ValueError, match="needs a newer lightop"):
        predict(create_predictor(configure(tmp_path / "later")), random(1, 3, 4, 4))


@pytest.mark.parametrize("only", [False, True])
def test_the_passes_by_name(small, only):
    prefix, x, expected = small
    predictor, ops = optimised(prefix, switch=lambda config: config.enable_custom_passes(lightop.paddle.PASSES, only))
    assert_close(predict(predictor, x), expected)
    assert (ops["conv2d_packed"], ops["transpose"]) == (4, 2)


def test_enable_keeps_other_custom_passes(tmp_path):
    def switch(config):
        config.enable_custom_passes(["identity_op_clean_pass"], custom_pass_only=True)
        lightop.paddle.enable(config)
        lightop.paddle.enable(config)

    net = Net(lambda net, x: F.relu(paddle._C_ops.cast(net.conv(x), paddle.float32)) @ x, conv=conv())
    _, ops = optimised(export(net, tmp_path / "model", [1, 8, 4, 4]), switch=switch)
    # The other pass took out the cast, so the ReLU was fused. No built-in pass gave the matmul to oneDNN.
    assert (ops["conv2d_packed"], ops["cast"], ops["relu"], ops["matmul"]) == (1, 0, 0, 1)


def is_switched(make_predictor, small):
    prefix, x, expected = small
    config = configure(prefix, onednn=False)
    config.enable_save_optim_model(True)
    assert_close(predict(make_predictor(config), x), expected)
    return "lightop" in (prefix.parent / "_optimized.json").read_text()


def test_enabled_reaches_every_way_to_make_a_predictor(small):
    deployment = types.ModuleType("deployment")
    exec("from paddle.inference import create_predictor as make", vars(deployment))
    deployment.make = inspect.unwrap(deployment.make)  # as if no block had been opened before
    pools = []

    def from_a_pool(config):
        pools.append(paddle.inference.PredictorPool(config, 2))
        return pools[-1].retrieve(1)

    def on_a_thread(config):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(paddle.inference.create_predictor, config).result()

    ways = [lambda config: deployment.make(config), from_a_pool, on_a_thread]
    with mock.patch.dict(sys.modules, deployment=deployment), lightop.paddle.enabled():
        with lightop.paddle.enabled():
            pass
        assert all(is_switched(way, small) for way in ways)
    assert not any(is_switched(way, small) for way in ways)


def test_enabled_leaves_the_config_and_ends_with_an_error(small):
    def inside_then_outside(config):
        with contextlib.suppress(KeyError), lightop.paddle.enabled():
            paddle.inference.create_predictor(config)
            raise KeyError
        return paddle.inference.create_predictor(config)

    assert not is_switched(inside_then_outside, small)


def test_enabled_keeps_other_custom_passes(tmp_path):
    net = Net(lambda net, x: F.relu(paddle._C_ops.cast(net.conv(x), paddle.float32)) @ x, conv=conv())
    prefix = export(net, tmp_path / "model", [1, 8, 4, 4])
    with lightop.paddle.enabled():
        _, ops = optimised(prefix, switch=lambda config: config.enable_custom_passes(["identity_op_clean_pass"], True))
    assert (ops["conv2d_packed"], ops["cast"], ops["relu"], ops["matmul"]) == (1, 0, 0, 1)


def test_enable_refuses_what_is_no_config():
    with pytest.raises(TypeError, match=r"config must be a paddle\.inference\.Config, got str"):
        lightop.paddle.enable("model.json")


def test_the_rewrites_for_a_gpu(tmp_path):
    run_python(Path(__file__).with_name("gpu_stand_in.py"), tmp_path)


def test_explain(tmp_path, capsys):
    net = Net(lambda net, x, weight: F.softmax(F.conv2d(F.relu(net.conv(x)), weight)), conv=conv())
    prefix = export(net, tmp_path / "model", [None, 8, 5, 6], [4, 8, 1, 1])
    for path in (tmp_path, prefix, f"{prefix}.json"):
        assert command_line(["explain", str(path)]) == 0
        lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
        assert lines[1].startswith(f"{net.conv.weight.name} 8x8x3x3 conv2d + add + relu fused a fused kernel")
        assert lines[2].startswith("(computed) 4x8x1x1 conv2d left its weight is not")
        assert "?x5x6x8 ?x8x5x6 lightop_conv2d_packed conv2d" in lines
        assert "Convolutions fused: 1 of 2. Other ops fused: 1 of 1. Transposes left: 2." in lines


def test_explain_ends_with_shares_of_the_time(tmp_path, capsys):
    net = Net(lambda net, x: F.softmax(net.conv(F.max_pool2d(net.conv(x), 5))), conv=conv())
    prefix = str(export(net, tmp_path / "model", [None, 8, None, None]))
    for arguments, shape in [([], "1x8x320x320"), (["--input", "2x8x10x15"], "2x8x10x15")]:
        command_line(["explain", prefix, *arguments])
        heading, _, *rows = capsys.readouterr().out.split("\n\n")[-1].splitlines()
        assert heading.startswith(f"A run on {shape} takes ")
        counts = {row.split()[0]: int(row.split()[1]) for row in rows}
        assert (counts["lightop_conv2d_packed"], counts["lightop_nhwc_pool"], counts["lightop_row_softmax"]) == (
            2,
            1,
            1,
        )
        assert sum(float(row.split()[-1].rstrip("%")) for row in rows) == pytest.approx(100, abs=1)
    command_line(["explain", prefix, "--input", "1x3x10x10"])
    assert "Not timed: the model fails on 1x3x10x10" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        command_line(["explain", prefix, "--input", "1x8x9x9", "--input", "1x2"])
    assert "once for each of the model's inputs (x), got 2" in capsys.readouterr().err


def test_what_the_teller_declines_is_left_with_its_reason(tmp_path, capsys):
    def body(net, x):
        return net.norm(net.conv(F.relu(net.huge(net.conv(x)))))

    net = Net(body, conv=conv(), huge=conv(size=19, groups=8), norm=paddle.nn.LayerNorm(6))
    ops = check(net, tmp_path, [[None, 8, 5, 6]], [[2, 8, 5, 6]])
    assert (ops["conv2d_packed"], ops["depthwise_conv2d"], ops["layer_norm"]) == (2, 1, 1)
    command_line(["explain", str(tmp_path / "model")])
    left = [line for line in capsys.readouterr().out.splitlines() if " left " in line]
    verdicts = [
        teller.conv2d((None, 5, 6, 8), (8, 1, 19, 19), padding=9, groups=8, data_format="NHWC", **ON_CPU),
        teller.layernorm((None, 8, 5, 6), **ON_CPU),
    ]
    assert all(line.endswith(verdict.reason) for line, verdict in zip(left, verdicts, strict=True))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "there is no model"),
        (["alone.json"], "alone.pdiparams, which does not exist"),
        (["damaged"], "Paddle cannot load"),
        (["damaged", "--dtype", "float16"], "needs --device cuda"),
    ],
)
def test_explain_refuses_bad_input(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name in ("alone.json", "damaged.json", "damaged.pdiparams"):
        Path(name).write_text("{")
    with pytest.raises(SystemExit):
        command_line(["explain", *arguments])
    assert message in capsys.readouterr().err


def test_explain_does_not_blame_sound_files(small, monkeypatch, capsys):
    monkeypatch.setattr("lightop.paddle._inference.PASSES", ("a_pass_that_fails",))
    with pytest.raises(SystemExit):
        command_line(["explain", str(small[0])])
    message = capsys.readouterr().err
    assert "the files are sound" in message
    assert "a_pass_that_fails" in message
    assert "cannot load" not in message


@pytest.mark.parametrize("new_ir", [True, False])
def test_a_first_predictor_that_other_code_configures_is_quiet(small, new_ir):
    """As PaddleOCR does. Paddle goes through the custom ops once in a process."""
    script = f"""
import paddle, lightop.paddle
config = paddle.inference.Config("{small[0]}.json", "{small[0]}.pdiparams")
config.disable_onednn()
config.enable_new_ir({new_ir})
paddle.inference.create_predictor(config)
"""
    log = run_python("-c", script).stderr
    assert "pir optimization completed" in log
    assert "registered" not in log


def test_the_example():
    result = run_python(ROOT / "examples" / "paddle_inference.py")
    assert "The two predictors agree" in result.stdout
    assert "already registered" not in result.stderr
