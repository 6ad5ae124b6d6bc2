"""The switch that puts lightop's passes into Paddle Inference."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import paddle

SUBGRAPH_PASS = "lightop_subgraph_pass"
# In the order in which they must run.
PASSES = ("lightop_conv_pass", "lightop_row_pass", "lightop_layout_pass", SUBGRAPH_PASS)

_Config = paddle.inference.Config
_set_custom_passes = _Config.enable_custom_passes
_custom_passes: "weakref.WeakKeyDictionary[Any, tuple[list[str], bool]]" = weakref.WeakKeyDictionary()


# A config's custom passes can be replaced but not read, so to add to them takes a note of each call.
@functools.wraps(_set_custom_passes)
def _set_and_note_custom_passes(config: Any, passes: Sequence[str] = (), custom_pass_only: bool = False) -> None:
    _set_custom_passes(config, passes, custom_pass_only)
    _custom_passes[config] = (list(passes), custom_pass_only)


_Config.enable_custom_passes = _set_and_note_custom_passes


def enable(config: Any) -> None:
    """Makes the predictors created from a `paddle.inference.Config` use lightop's kernels.

    Custom passes that the config has been given since `lightop.paddle` was imported stay, and run first.
    """
    if not isinstance(config, _Config):
        raise TypeError(f"lightop.enable: config must be a paddle.inference.Config, got {type(config).__name__}")
    engines = {
        "TensorRT": config.tensorrt_engine_enabled(),
        "ONNX Runtime": config.onnxruntime_enabled(),
        "OpenVINO": config.openvino_engine_enabled(),
    }
    for engine, is_enabled in engines.items():
        if is_enabled:
            raise ValueError(f"lightop.enable: config must run on Paddle's own executor, got one with {engine} on")
    # Without these two, Paddle silently ignores custom passes for a .pdmodel file.
    config.enable_new_ir(True)
    config.enable_new_executor(True)
    passes, custom_pass_only = _custom_passes.get(config, ([], False))
    config.enable_custom_passes([*(name for name in passes if name not in PASSES), *PASSES], custom_pass_only)


def switched_copy(config: Any) -> Any:
    copy = _Config(config)
    if config in _custom_passes:
        _custom_passes[copy] = _custom_passes[config]
    enable(copy)
    return copy
