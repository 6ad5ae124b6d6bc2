"""Group norm and batch norm, with an activation before or after."""

from __future__ import annotations

from ..._named_options import activation_arguments, channel_axis
from .._backend import Dtype, Tensor, autocast_dtype, call, is_channels_last, wants_gradient


def groupnorm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    data_format: str = "NCHW",
    out_dtype: Dtype | None = None,
) -> Tensor:
    """Normalises each sample's groups of channels, then applies each channel's weight and bias.

    `data_format` is "NCHW" or "NHWC", with any number of spatial axes. A PyTorch `channels_last` tensor is
    "NCHW", and its result stays `channels_last`.
    """
    out_dtype = autocast_dtype("group_norm", x) if out_dtype is None else out_dtype
    return call("groupnorm", x, weight, bias, num_groups, *_layout("groupnorm", x, data_format), eps, out_dtype)[0]


def gn_silu(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    data_format: str = "NCHW",
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`silu(groupnorm(x))`."""
    out_dtype = autocast_dtype("group_norm", x) if out_dtype is None else out_dtype
    return call("gn_silu", x, weight, bias, num_groups, *_layout("gn_silu", x, data_format), eps, out_dtype)[0]


def celu_gn(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    data_format: str = "NCHW",
    alpha: float = 1.0,
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`groupnorm(celu(x, alpha))`."""
    out_dtype = autocast_dtype("group_norm", x) if out_dtype is None else out_dtype
    return call("celu_gn", x, weight, bias, num_groups, alpha, *_layout("celu_gn", x, data_format), eps, out_dtype)[0]


def bn_act(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    act: str,
    training: bool,
    momentum: float = 0.1,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    act_param: float | None = None,
    unbiased_running_var: bool = True,
    data_format: str = "NCHW",
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`act(batchnorm(x) + residual)`, in the residual's dtype if there is one.

    Training uses the batch's statistics and, unless they are None, updates the running ones in place;
    `momentum` weighs the new batch. `data_format` is as for `groupnorm`.
    """
    options = (*activation_arguments("bn_act", act, act_param), *_layout("bn_act", x, data_format), eps)
    out_dtype = autocast_dtype(act, x, residual) if out_dtype is None else out_dtype
    tensors = x, running_mean, running_var, weight, bias, residual
    return _batch_norm("bn_act", tensors, (*options, out_dtype), (momentum, unbiased_running_var) if training else None)


def bn_relu(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    training: bool,
    momentum: float = 0.1,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    unbiased_running_var: bool = True,
    data_format: str = "NCHW",
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`relu(batchnorm(x) + residual)`. See `bn_act`."""
    out_dtype = autocast_dtype("relu", x, residual) if out_dtype is None else out_dtype
    tensors, options = (x, running_mean, running_var, weight, bias, residual), _layout("bn_relu", x, data_format)
    return _batch_norm(
        "bn_relu", tensors, (*options, eps, out_dtype), (momentum, unbiased_running_var) if training else None
    )


def _layout(op: str, x: Tensor, data_format: str) -> tuple[int, bool]:
    axis = channel_axis(op, data_format)
    return axis, axis == 1 and is_channels_last(x)


def _batch_norm(
    op: str, tensors: tuple[Tensor | None, ...], options: tuple[object, ...], update: tuple[float, bool] | None
) -> Tensor:
    for name, running in (("running_mean", tensors[1]), ("running_var", tensors[2])):
        if wants_gradient(running):
            raise ValueError(f"lightop.{op}: {name} must not require a gradient, since it gets none")
    return call(f"{op}_eval", *tensors, *options)[0] if update is None else call(op, *tensors, *options, *update)[0]
