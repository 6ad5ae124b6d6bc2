"""Turns a checkpoint's experts into the packed form. Only one of them is unpacked at a time."""

import numpy as np

from lightop._core.backend import Array
from lightop._core.declaration import DTYPES
from lightop._ops.quant_gemm.form import GROUP_SIZE_CHOICES, Form, checked_group_size, form_of, is_group_size
from lightop._ops.quant_gemm.packed_format import GROUP_SIZES, STEP_DEPTH

from .arrays import beside, zeros
from .checkpoint import CALLER, Checkpoint, refusal
from .layout import packed_scales, packed_weight

_PADDING = -1


def pack(checkpoint: Checkpoint, group_size: int | None) -> tuple[Form, list[Array | None]]:
    """Returns the form and its tensors. Zero points that are all zero and an order that changes nothing are dropped."""
    experts, ins = range(checkpoint.experts), checkpoint.ins
    checkpoint.require_true_gptq_version()
    size = _group_size(checkpoint, group_size)
    orders = [_order(checkpoint, expert, size) for expert in experts]
    form = form_of(
        CALLER,
        (checkpoint.experts, checkpoint.outs, ins),
        checkpoint.bits,
        size,
        DTYPES.index(checkpoint.scale.dtype),
        has_zero_points=any(checkpoint.zeros(expert).any() for expert in experts),
        has_g_idx=any((np.diff(order) != 1).any() for order in orders),
        fp8=checkpoint.is_fp8,
    )
    # The checkpoint's group that each packed one lies in.
    sources = np.arange(0, ins, form.group_size or ins) // size

    def packed(expert: int) -> list[Array]:
        values, order = checkpoint.values(expert), orders[expert]
        values = values[:, beside(order, values)] if form.has_g_idx else values
        scales = checkpoint.scales(expert)[:, sources]
        zero_points = checkpoint.zeros(expert)[:, sources] if form.has_zero_points else None
        return [
            packed_weight(values, form.bits),
            packed_scales(scales, zero_points, form.group_size, checkpoint.scale.dtype),
            np.pad(order, (0, -ins % STEP_DEPTH), constant_values=_PADDING),
        ]

    tensors: list[Array | None] = []
    for expert in experts:
        parts = packed(expert)
        tensors = tensors or [each and zeros(*each, part) for each, part in zip(form.tensors(), parts, strict=True)]
        for tensor, part in zip(tensors, parts, strict=True):
            if tensor is not None:
                tensor[expert] = part
    return form, tensors


def _group_size(checkpoint: Checkpoint, stated: int | None) -> int:
    """That of every group but perhaps the last."""
    ins, groups = checkpoint.ins, checkpoint.groups
    if stated is not None:
        size = checked_group_size(CALLER, stated, ins)
        if (wanted := -(-ins // size)) != groups:
            raise refusal("scale", f"have {wanted} groups for {ins} input channels and group_size={stated}", groups)
        return size
    if groups == 1:
        return ins
    if (indices := checkpoint.group_indices(0)) is not None:
        sizes = [int((indices == 0).sum())]
    elif ins % groups == 0 and not is_group_size(ins // groups):
        sizes = []  # its groups may well be equal, of a size that the kernels do not take
    else:
        sizes = sorted({*GROUP_SIZES, *range(STEP_DEPTH, ins, STEP_DEPTH)})
    fitting = [size for size in sizes if is_group_size(size) and -(-ins // size) == groups]
    given = f"{groups} groups over {ins} input channels"
    if len(fitting) > 1:
        sizes_text = f"{', '.join(map(str, fitting[:-1]))} or {fitting[-1]}"
        raise refusal("group_size", f"be given, because {given} may be of {sizes_text}", None)
    if not fitting:
        raise refusal(
            "scale" if indices is None else "g_idx",
            f"have one group, or groups of {GROUP_SIZE_CHOICES} (state group_size if the last is shorter)",
            given if indices is None else f"{given}, the first of {sizes[0]}",
        )
    return fitting[0]


def _order(checkpoint: Checkpoint, expert: int, size: int) -> Array:
    """The input channels, group by group."""
    positions, indices = np.arange(checkpoint.ins), checkpoint.group_indices(expert)
    if indices is None:
        return positions
    counts, wanted = np.bincount(indices, minlength=checkpoint.groups), np.bincount(positions // size)
    if (wrong := np.flatnonzero(counts != wanted)).size:
        group = wrong[0]
        raise refusal("g_idx", f"give group {group} {wanted[group]} channels", f"{counts[group]} in expert {expert}")
    return np.argsort(indices, kind="stable")
