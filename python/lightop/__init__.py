"""Fused deep-learning operators. Import `lightop.torch`, `lightop.paddle` or `lightop.oneflow` to use them.

Importing this package imports no framework. Asking it for a layer, as in `from lightop import LnAddDropout`,
gives the PyTorch one.
"""

import importlib
from typing import Any

from ._version import __version__

__all__ = ["__version__"]

_SUBMODULES = frozenset({"teller"})
_TORCH_LAYERS = frozenset(
    {
        *("LayerNorm", "LnDropout", "LnAddDropout", "LnAddDropoutBias", "LnDropPath"),
        *("RMSNorm", "RMSNormDropout", "RMSNormAddDropout", "RMSNormAddDropoutBias"),
        *("DropPath", "AddDropout", "FuseBiasDropoutAdd", "FuseBiasGelu", "FuseBiasSwiGLU", "SwiGLU", "GeGLU"),
        *("FuseSoftmax", "FuseLogSoftmax", "FusedScaleMaskSoftmax", "FusedScaleMaskSoftmaxDropout"),
        *("GroupNorm", "GNSilu", "CeluGN"),
        *("FuseBatchNormRelu1d", "FuseBatchNormRelu2d", "FuseBatchNormRelu3d", "FuseBatchNormAct2d"),
        *("CTCLoss", "RNNTLoss"),
        "Conv2dBiasAct",
        *("W8A8Linear", "MoEGemm", "FusedExperts"),
    }
)


def __getattr__(name: str) -> Any:
    if name in _TORCH_LAYERS:
        return getattr(importlib.import_module("lightop.torch.nn"), name)
    if name in _SUBMODULES:
        return importlib.import_module(f"lightop.{name}")
    raise AttributeError(f"module 'lightop' has no attribute {name!r}")
