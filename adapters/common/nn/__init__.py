"""A layer for each op, written once.

This package is installed under each adapter, where `.._layer_bases` gives that framework's base classes.
"""

from ._channel_norm import (
    CeluGN,
    FuseBatchNormAct2d,
    FuseBatchNormRelu1d,
    FuseBatchNormRelu2d,
    FuseBatchNormRelu3d,
    GNSilu,
    GroupNorm,
)
from ._conv import Conv2dBiasAct
from ._elementwise import AddDropout, DropPath, FuseBiasDropoutAdd, FuseBiasGelu, FuseBiasSwiGLU, GeGLU, SwiGLU
from ._losses import CTCLoss, RNNTLoss
from ._quant_gemm import FusedExperts, MoEGemm, W8A8Linear
from ._row_norm import (
    LayerNorm,
    LnAddDropout,
    LnAddDropoutBias,
    LnDropout,
    LnDropPath,
    RMSNorm,
    RMSNormAddDropout,
    RMSNormAddDropoutBias,
    RMSNormDropout,
)
from ._softmax import FusedScaleMaskSoftmax, FusedScaleMaskSoftmaxDropout, FuseLogSoftmax, FuseSoftmax

__all__ = [
    "AddDropout",
    "CTCLoss",
    "CeluGN",
    "Conv2dBiasAct",
    "DropPath",
    "FuseBatchNormAct2d",
    "FuseBatchNormRelu1d",
    "FuseBatchNormRelu2d",
    "FuseBatchNormRelu3d",
    "FuseBiasDropoutAdd",
    "FuseBiasGelu",
    "FuseBiasSwiGLU",
    "FuseLogSoftmax",
    "FuseSoftmax",
    "FusedExperts",
    "FusedScaleMaskSoftmax",
    "FusedScaleMaskSoftmaxDropout",
    "GNSilu",
    "GeGLU",
    "GroupNorm",
    "LayerNorm",
    "LnAddDropout",
    "LnAddDropoutBias",
    "LnDropPath",
    "LnDropout",
    "MoEGemm",
    "RMSNorm",
    "RMSNormAddDropout",
    "RMSNormAddDropoutBias",
    "RMSNormDropout",
    "RNNTLoss",
    "SwiGLU",
    "W8A8Linear",
]

# Pickled models name their classes, and must not name the private file that a class happens to be in.
for _name in __all__:
    globals()[_name].__module__ = __name__
