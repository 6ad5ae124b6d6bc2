"""The public functions, written once.

This package is installed under each adapter, where `.._backend` is that framework's side of it.
"""

from ._row_norm import (
    layernorm,
    ln_add_dropout,
    ln_add_dropout_bias,
    ln_dropout,
    ln_droppath,
    rmsnorm,
    rn_add_dropout,
    rn_add_dropout_bias,
    rn_dropout,
)

__all__ = [
    "layernorm",
    "ln_add_dropout",
    "ln_add_dropout_bias",
    "ln_dropout",
    "ln_droppath",
    "rmsnorm",
    "rn_add_dropout",
    "rn_add_dropout_bias",
    "rn_dropout",
]
