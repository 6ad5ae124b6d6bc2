"""Paddle Inference on the CPU: lightop's predictor beside the stock one, OpenVINO and ONNX Runtime.

The last two need the packages openvino, onnxruntime and paddle2onnx. docs/inference.md has the method.
"""

import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.vision import models
from paddle_models import MODELS, Encoder, calibrate
from tqdm import tqdm

import lightop.paddle
from lightop._tools import spelling
from lightop._tools.bench.host import Host
from lightop._tools.bench.runner import Contest, Entrant
from lightop._tools.explain_model import find_model_files, latest_inputs

Shapes = Sequence[tuple[int, ...]]
Inputs = dict[str, np.ndarray]
Step = Callable[[], list[np.ndarray]]
Programs = dict[str, Path]  # one model's, by their suffixes

# OpenMP's threads spin for 0.2 s after their last work, and until then take a core from the next contender.
SPIN_SECONDS = 0.22
WARMING_SECONDS, TURN_SECONDS = 0.04, 0.06

CLASSIFIERS: dict[str, tuple[Callable[[], Any], tuple[int, ...]]] = {
    **{name: (MODELS[name][0], (1, 3, 224, 224)) for name in MODELS if name != "text_detector"},
    "mobilenet_v1_0.5": (functools.partial(models.mobilenet_v1, scale=0.5), (1, 3, 192, 192)),
    "mobilenet_v2_0.75": (functools.partial(models.mobilenet_v2, scale=0.75), (1, 3, 256, 320)),
    "mobilenet_v3_large_1.25": (functools.partial(models.mobilenet_v3_large, scale=1.25), (2, 3, 160, 160)),
}


def saved_classifier(name: str, folder: Path) -> Programs:
    """In both formats, since the stock predictor has another executor for each."""
    make, shape = CLASSIFIERS[name]

    def save(suffix: str) -> Path:
        paddle.seed(0)
        prefix = folder / suffix[1:] / "model"
        paddle.jit.save(calibrate(make()), str(prefix), input_spec=[paddle.static.InputSpec(shape)])
        return prefix.with_suffix(suffix)

    programs = {".json": save(".json")}
    with paddle.pir_utils.OldIrGuard():
        paddle.disable_static()
        return {**programs, ".pdmodel": save(".pdmodel")}


def saved_encoder(folder: Path) -> Programs:
    paddle.seed(0)
    encoder = Encoder()
    encoder.eval()
    paddle.jit.save(encoder, str(folder / "model"), input_spec=[paddle.static.InputSpec([None, None], "int64")])
    return {".json": folder / "model.json"}


def predictor_for(program: Path, threads: int, *, onednn: bool, with_lightop: bool = False) -> Any:
    config = paddle.inference.Config(str(program), str(program.with_suffix(".pdiparams")))
    config.enable_onednn() if onednn else config.disable_onednn()
    config.set_cpu_math_library_num_threads(threads)
    config.disable_glog_info()
    if with_lightop:
        lightop.paddle.enable(config)
    return paddle.inference.create_predictor(config)


def example_inputs(predictor: Any, shapes: Shapes) -> Inputs:
    """For the latest predictor that has lightop's switch."""
    names, declared = predictor.get_input_names(), latest_inputs()
    return {name: declared[name].example(shape) for name, shape in zip(names, shapes, strict=True)}


def paddle_step(predictor: Any, inputs: Inputs) -> Step:
    given = [predictor.get_input_handle(name) for name in predictor.get_input_names()]
    results = [predictor.get_output_handle(name) for name in predictor.get_output_names()]

    def run() -> list[np.ndarray]:
        for handle, values in zip(given, inputs.values(), strict=True):
            handle.copy_from_cpu(values)
        predictor.run()
        return [handle.copy_to_cpu() for handle in results]

    return run


def run_apart(what: str, code: str, *arguments: object) -> None:
    """For what ends its process on some models."""
    command = [sys.executable, "-c", f"import sys; {code}", *map(str, arguments)]
    if (result := subprocess.run(command, capture_output=True, text=True, check=False)).returncode != 0:
        raise ValueError(f"{what} fails: {result.stderr}")


@functools.cache
def as_onnx(program: Path, folder: Path) -> str:
    source, target = program, str(folder / "model.onnx")
    if program.suffix == ".json":
        model, source = json.loads(program.read_text()), folder / "for_onnx.json"
        # paddle2onnx 2.1 reads a resize's factors only as float32, and Paddle 3.3 writes float64.
        for op in model["program"]["regions"][0]["blocks"][0]["ops"]:
            if op["#"].endswith("_interp"):
                for factor in next(attribute for attribute in op["A"] if attribute["N"] == "scale")["AT"]["D"]:
                    factor["#"] = "0.a_f32"
        source.write_text(json.dumps(model))
    code = "import paddle2onnx; paddle2onnx.export(*sys.argv[1:], 17, optimize_tool='None')"
    run_apart("paddle2onnx", code, source, program.with_suffix(".pdiparams"), target)
    return target


def in_order(inputs: Inputs, names: Sequence[str]) -> Inputs:
    """The two formats of one model may name its input differently."""
    return inputs if set(names) == set(inputs) else dict(zip(names, inputs.values(), strict=True))


def openvino_step(programs: Programs, inputs: Inputs, threads: int, folder: Path) -> Step:
    import openvino

    source = programs.get(".pdmodel") or as_onnx(programs[".json"], folder)
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    model = openvino.Core().compile_model(str(source), "CPU", settings)
    request, feeds = model.create_infer_request(), in_order(inputs, [given.any_name for given in model.inputs])
    return lambda: list(request.infer(feeds).values())


def onnxruntime_step(programs: Programs, inputs: Inputs, threads: int, folder: Path) -> Step:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(as_onnx(next(iter(programs.values())), folder), options)
    feeds = in_order(inputs, [given.name for given in session.get_inputs()])
    return lambda: session.run(None, feeds)


def error_of(results: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Of the first two results. A detector's later ones follow a sort of scores that are nearly equal."""
    pairs = zip(results[:2], expected[:2], strict=True)
    return max(float(np.abs(got - wanted).max() / np.abs(wanted).max()) for got, wanted in pairs)


def entrants(name: str, save: Callable[[Path], Programs], shapes: Shapes, threads: int) -> list[Entrant]:
    """Errors are against the stock predictor with oneDNN off."""
    with tempfile.TemporaryDirectory() as scratch:
        programs = save(folder := Path(scratch))
        first = next(iter(programs.values()))
        ours = predictor_for(first, threads, onednn=True, with_lightop=True)
        inputs = example_inputs(ours, shapes)

        def on_paddle(program: Path, **settings: bool) -> Step:
            return paddle_step(predictor_for(program, threads, **settings), inputs)

        def on_onednn(program: Path) -> Step:
            if name not in CLASSIFIERS:
                code = "import paddle.inference as p; p.create_predictor(p.Config(*sys.argv[1:]))"
                run_apart("loading", code, program, program.with_suffix(".pdiparams"))
            return on_paddle(program, onednn=True)

        def entrant(contender: str, step: Step) -> Entrant:
            return Entrant(contender, step, error_of(step(), expected))

        expected = (plain := on_paddle(first, onednn=False))()
        found = [
            entrant("lightop", paddle_step(ours, inputs)),
            entrant("lightop, oneDNN off", on_paddle(first, onednn=False, with_lightop=True)),
            entrant("stock, oneDNN off", plain),
        ]
        peers = {f"stock {each}": functools.partial(on_onednn, programs[each]) for each in programs}
        peers["OpenVINO"] = functools.partial(openvino_step, programs, inputs, threads, folder)
        peers["ONNX Runtime"] = functools.partial(onnxruntime_step, programs, inputs, threads, folder)
        for peer, make in peers.items():
            try:
                found.append(entrant(peer, make()))
            except Exception as error:  # each peer has kinds of its own
                tqdm.write(f"{name} does not run on {peer}: {' '.join(str(error).split())[-200:]}", sys.stderr)
        return found


def paddle_deployments(host: Host) -> Iterator[Contest]:
    def contest(name: str, save: Callable[[Path], Programs], shapes: Shapes) -> Contest:
        prepare = functools.partial(entrants, name, save, shapes, host.threads)
        shape = " ".join("x".join(map(str, each)) for each in shapes)
        run_up = SPIN_SECONDS if host.threads > 1 else WARMING_SECONDS
        return Contest(name, shape, "float32", prepare, TURN_SECONDS, run_up_seconds=run_up)

    for path, *words in host.models:
        program = find_model_files(Path(path))[0]
        shapes = [shape for text in spelling.shape_texts(words) if (shape := spelling.extents(text))]
        if not shapes:
            raise ValueError(f"--model {path} must be followed by each input's shape, such as 1x3x640x640")
        yield contest(Path(path).stem, functools.partial(lambda found, _: {found.suffix: found}, program), shapes)
    yield contest("encoder", saved_encoder, [(1, 128)])
    for name, (_, shape) in CLASSIFIERS.items():
        yield contest(name, functools.partial(saved_classifier, name), [shape])
