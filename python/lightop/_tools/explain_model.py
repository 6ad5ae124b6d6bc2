"""`lightop explain MODEL`: what the passes do to a Paddle Inference model."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightop._core.table import aligned

from .time_shares import Declared, Shape, time_shares

_SUFFIXES = (".json", ".pdmodel")
_PRECISIONS = {"float32": "Float32", "float16": "Half", "bfloat16": "Bfloat16"}
_GPU_POOL_MEGABYTES = 100


def explain_model(model: Path, device: str = "cpu", dtype: str = "float32", shapes: Sequence[Shape] = ()) -> str:
    """Builds a real predictor, so the account is of what the passes did and not of what they might do."""
    program, parameters = find_model_files(model)
    if device == "cpu" and dtype != "float32":
        raise ValueError(f"--dtype {dtype} is Paddle's GPU mixed precision, and needs --device cuda")

    import paddle

    from lightop.paddle import _inference as switch

    config = paddle.inference.Config(str(program), str(parameters))
    config.disable_glog_info()
    if device == "cuda":
        if not paddle.is_compiled_with_cuda():
            raise ValueError("--device cuda needs a GPU build of Paddle")
        config.enable_use_gpu(_GPU_POOL_MEGABYTES, 0, getattr(paddle.inference.PrecisionType, _PRECISIONS[dtype]))
    switch.enable(config)
    # A subgraph would hide its ops from the executor, and so from the clock.
    config.enable_custom_passes([name for name in switch.PASSES if name != switch.SUBGRAPH_PASS])
    try:
        predictor = paddle.inference.create_predictor(config)
    except Exception as error:  # Paddle raises half a dozen kinds
        _check_files(program, parameters)
        raise ValueError(
            f"Paddle loads {program} on the CPU without lightop, so the files are sound. "
            f"With lightop's passes on {device}, the predictor fails: {str(error).strip()}"
        ) from error
    findings = _latest_findings()
    if device != "cpu":  # a GPU's ops only queue their work, so the host cannot time them one by one
        return _describe(findings)
    return f"{_describe(findings)}\n\n{time_shares(predictor, latest_inputs(), shapes)}"


def latest_inputs() -> dict[str, Declared]:
    """Those of the last model that lightop's passes saw. A predictor does not tell their dtypes."""
    return {name: Declared(shape, kind) for name, shape, kind in _latest_findings()["input"]}


def _check_files(program: Path, parameters: Path) -> None:
    """Loads them with no pass at all, so that only they can be at fault."""
    import paddle

    config = paddle.inference.Config(str(program), str(parameters))
    config.disable_glog_info()
    config.disable_onednn()
    config.switch_ir_optim(False)
    config.enable_custom_passes([], True)
    try:
        paddle.inference.create_predictor(config)
    except Exception as error:
        raise ValueError(f"Paddle cannot load {program}: {str(error).strip()}") from error


def find_model_files(model: Path) -> tuple[Path, Path]:
    """The program and its parameters, from the program's path, that path less its suffix, or its folder."""
    if model.is_dir():
        stems = sorted({path.with_suffix("") for path in model.glob("*.pdiparams")})
        if len(stems) != 1:
            raise ValueError(f"{model} must hold one .pdiparams file, and holds {len(stems)}; name the model's file")
        model = stems[0]
    candidates = [model] if model.suffix in _SUFFIXES else [Path(f"{model}{suffix}") for suffix in _SUFFIXES]
    program = next((path for path in candidates if path.is_file()), None)
    if program is None:
        raise ValueError(f"there is no model {' or '.join(map(str, candidates))}")
    parameters = program.with_suffix(".pdiparams")
    if not parameters.is_file():
        raise ValueError(f"the parameters of {program} must be in {parameters}, which does not exist")
    return program, parameters


def _latest_findings() -> dict[str, list[list[str]]]:
    """The lines of adapters/paddle/csrc/report.h, by their first field."""
    from lightop.paddle._backend.calls import ADAPTER

    report: Any = ADAPTER.lightop_paddle_report
    report.restype = ctypes.c_char_p
    findings: dict[str, list[list[str]]] = {"input": [], "convolution": [], "row": [], "transpose": []}
    for line in report().decode(errors="replace").splitlines():
        kind, *fields = line.split("\t")
        findings[kind].append(fields)
    return findings


def _describe(findings: dict[str, list[list[str]]]) -> str:
    headings = {
        "convolution": ["convolution", "weight", "pattern", "outcome", "reason"],
        "row": ["op", "input", "outcome", "reason"],
        "transpose": ["transpose of", "to", "after", "before"],
    }
    tables = [aligned([names, *findings[kind]], len(names)) for kind, names in headings.items() if findings[kind]]

    def fused(kind: str) -> str:
        return f"{sum(fields[-2] == 'fused' for fields in findings[kind])} of {len(findings[kind])}"

    totals = (
        f"Convolutions fused: {fused('convolution')}. Other ops fused: {fused('row')}. "
        f"Transposes left: {len(findings['transpose'])}."
    )
    return "\n\n".join([*tables, totals])
