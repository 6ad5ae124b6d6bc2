"""Lets torchvision be imported beside the CPU-only PyTorch, as timm, transformers and diffusers need.

PyPI's torchvision is built for CUDA, so its extension does not load there. Its Python works without one, except that it
registers fake kernels for two of the extension's operators.
"""

import importlib.util
from pathlib import Path

import torch


def declare_missing_operators() -> None:
    spec = importlib.util.find_spec("torchvision")
    if spec is None or spec.origin is None:
        return
    try:
        for extension in Path(spec.origin).parent.glob("_C.*"):
            torch.ops.load_library(extension)
    except OSError:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
