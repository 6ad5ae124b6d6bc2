"""Exported Paddle models on one CPU thread: lightop's predictor beside the stock one, OpenVINO and ONNX Runtime.

Times are the process's CPU time, which other load on the machine disturbs least. It needs the packages openvino,
onnxruntime and paddle2onnx. docs/inference.md has the method.
"""

import argparse
import csv
import functools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import openvino
import paddle
import paddle2onnx
from paddle import nn
from paddle.vision import models
from paddle_models import calibrate

import lightop.paddle
from lightop._tools.explain_model import find_model_files

Inputs = Sequence[np.ndarray]
Step = Callable[[], list[np.ndarray]]

COMPARED = 2  # a detector's later results follow a sort of scores that are nearly equal
VOCABULARY = 4000


class Encoder(nn.Layer):
    """Shaped like ERNIE 3.0 medium."""

    def __init__(self, width: int = 768) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(512, width)
        self.norm, self.pooler = nn.LayerNorm(width), nn.Linear(width, width)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 12, 4 * width, activation="gelu"), 6)

    def forward(self, ids: Any) -> Any:
        mask = paddle.unsqueeze((ids == 0).astype("float32") * -1e4, [1, 2])
        places = paddle.cumsum(paddle.ones_like(ids), 1) - 1
        tokens = self.encoder(self.norm(self.words(ids) + self.places(places)), mask)
        return tokens, paddle.tanh(self.pooler(tokens[:, 0]))


# By their folders' names, with their inputs' shapes.
EXPORTED: dict[str, list[tuple[int, ...]]] = {
    "ocr_det": [(1, 3, 640, 640)],
    "ocr_rec": [(6, 3, 48, 320)],
    "liteseg": [(1, 3, 512, 512)],
    "picodet": [(1, 3, 320, 320), (1, 2)],
}
CLASSIFIERS = {
    "mobilenet_v1_0.5": (functools.partial(models.mobilenet_v1, scale=0.5), (1, 3, 192, 192)),
    "mobilenet_v2_0.75": (functools.partial(models.mobilenet_v2, scale=0.75), (1, 3, 256, 320)),
    "mobilenet_v3_large": (models.mobilenet_v3_large, (1, 3, 224, 224)),
    "resnet50": (models.resnet50, (1, 3, 224, 224)),
}


def cases(exported: Path | None, scratch: Path, only: Sequence[str]) -> Iterator[tuple[str, Path, Inputs]]:
    generator = np.random.default_rng(0)
    inputs: Inputs
    for name in only or [*(EXPORTED if exported else ()), "encoder", *CLASSIFIERS]:
        prefix = scratch / name / "model"
        paddle.seed(0)
        if name in EXPORTED:
            if not exported:
                raise SystemExit(f"{name} needs --exported")
            image, *scales = EXPORTED[name]
            inputs = [generator.standard_normal(image, np.float32), *(np.ones(each, np.float32) for each in scales)]
            prefix = exported / name / "inference"
        elif name == "encoder":
            encoder, inputs = Encoder(), [generator.integers(1, VOCABULARY, (1, 128))]
            encoder.eval()
            paddle.jit.save(encoder, str(prefix), input_spec=[paddle.static.InputSpec([None, None], "int64")])
        else:
            make, shape = CLASSIFIERS[name]
            inputs = [generator.standard_normal(shape, np.float32)]
            with paddle.pir_utils.OldIrGuard():  # for a .pdmodel, which OpenVINO reads itself
                paddle.disable_static()
                paddle.jit.save(calibrate(make()), str(prefix), input_spec=[paddle.static.InputSpec(shape)])
        yield name, find_model_files(prefix)[0], inputs


def paddle_step(program: Path, inputs: Inputs, *, onednn: bool, with_lightop: bool) -> Step:
    config = paddle.inference.Config(str(program), str(program.with_suffix(".pdiparams")))
    config.enable_onednn() if onednn else config.disable_onednn()
    config.set_cpu_math_library_num_threads(1)
    config.disable_glog_info()
    if with_lightop:
        lightop.paddle.enable(config)
    predictor = paddle.inference.create_predictor(config)

    def run() -> list[np.ndarray]:
        for name, values in zip(sorted(predictor.get_input_names()), inputs, strict=True):
            predictor.get_input_handle(name).copy_from_cpu(values)
        predictor.run()
        return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]

    return run


@functools.cache
def as_onnx(program: Path, scratch: Path) -> str:
    target, copy = (scratch / f"{program.parent.name}{suffix}" for suffix in (".onnx", ".json"))
    model = json.loads(program.read_text())
    # paddle2onnx 2.1 reads a resize's factors only as float32, and Paddle 3.3 writes float64.
    for op in model["program"]["regions"][0]["blocks"][0]["ops"]:
        if op["#"].endswith("_interp"):
            for factor in next(attribute for attribute in op["A"] if attribute["N"] == "scale")["AT"]["D"]:
                factor["#"] = "0.a_f32"
    copy.write_text(json.dumps(model))
    paddle2onnx.export(str(copy), str(program.with_suffix(".pdiparams")), str(target), 17, optimize_tool="None")
    return str(target)


def openvino_step(program: Path, inputs: Inputs, scratch: Path) -> Step:
    model = str(program) if program.suffix == ".pdmodel" else as_onnx(program, scratch)
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(list(inputs)).values())


def onnxruntime_step(program: Path, inputs: Inputs, scratch: Path) -> Step:
    if program.suffix != ".json":
        raise ValueError("it is timed on .json models only")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(as_onnx(program, scratch), options)
    feeds = {given.name: values for given, values in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feeds)


def cpu_seconds(step: Step) -> float:
    """Of a second call, since the first finds the caches full of another contender's weights."""
    step()
    started = time.process_time()
    step()
    return time.process_time() - started


def contest(name: str, program: Path, inputs: Inputs, scratch: Path, rounds: int) -> Iterator[list[str]]:
    makers: dict[str, Callable[[Path, Inputs], Step]] = {
        "lightop": functools.partial(paddle_step, onednn=True, with_lightop=True),
        "lightop, oneDNN off": functools.partial(paddle_step, onednn=False, with_lightop=True),
        "stock": functools.partial(paddle_step, onednn=True, with_lightop=False),
        "OpenVINO": functools.partial(openvino_step, scratch=scratch),
        "ONNX Runtime": functools.partial(onnxruntime_step, scratch=scratch),
    }
    plain = paddle_step(program, inputs, onednn=False, with_lightop=False)
    expected, steps, errors = plain()[:COMPARED], {}, {}
    for contender, make in makers.items():
        try:
            step = make(program, inputs)
            pairs = zip(step()[:COMPARED], expected, strict=True)
            errors[contender] = max(np.abs(got - wanted).max() / np.abs(wanted).max() for got, wanted in pairs)
            steps[contender] = step
        except Exception as error:  # each peer has kinds of its own
            if "lightop" in contender:
                raise
            print(f"{name} does not run on {contender}: {' '.join(str(error).split())[-200:]}", file=sys.stderr)
    times = [{contender: cpu_seconds(step) for contender, step in steps.items()} for _ in range(rounds)]
    medians = {contender: statistics.median(each[contender] for each in times) for contender in steps}
    # The plain predictor is much the slowest on most, and takes one turn.
    medians["stock, oneDNN off"], errors["stock, oneDNN off"] = cpu_seconds(plain), 0
    shape = "x".join(map(str, inputs[0].shape))
    for contender, seconds in medians.items():
        yield [name, shape, contender, f"{seconds * 1e3:.2f}", f"{errors[contender]:.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help="where the rows go")
    parser.add_argument("--exported", type=Path, help=f"a folder with the models {', '.join(EXPORTED)}")
    parser.add_argument("--only", nargs="+", default=(), choices=[*EXPORTED, "encoder", *CLASSIFIERS])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, options.csv.open("w", newline="") as file:
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow(["model", "shape", "contender", "cpu_ms", "max_error"])
        for name, program, inputs in cases(options.exported, Path(scratch), options.only):
            rows.writerows(contest(name, program, inputs, Path(scratch), options.rounds))
            file.flush()


if __name__ == "__main__":
    main()
