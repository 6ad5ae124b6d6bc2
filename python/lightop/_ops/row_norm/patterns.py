"""Where `optimize` uses the row norms: a framework's own or a handwritten one, with what comes before it."""

from collections.abc import Mapping
from typing import Any

from lightop._core.patterns import (
    Node,
    anything,
    either,
    fusion,
    number,
    op,
    optional,
    output,
    shared,
    tagged,
    tensor,
    vector,
)
from lightop._ops.elementwise.scale_add import modulate
from lightop._ops.elementwise.scale_patterns import (
    GATE_SUM,
    LAYER_SCALE_SUM,
    by_sample,
    is_gate,
    is_layer_scale,
    scaled_sum,
)
from lightop._ops.spellings import (
    ADDENDS,
    RESIDUAL,
    X,
    before_casts,
    biased,
    by_channel,
    dropout,
    dropped,
    in_memory_order,
    no_wider,
    reciprocal_root,
    square,
    with_view,
)

from .layer_norm import layernorm, ln_add_dropout, ln_add_dropout_bias, ln_dropout
from .rms_norm import rmsnorm, rn_add_dropout, rn_add_dropout_bias, rn_dropout
from .unit_length import LONGEST, SHORTEST, l2_normalize

EPS, WEIGHT, BIAS = number("eps"), vector("weight"), vector("bias")


_OFFSET_WEIGHT = number("weight_offset") + WEIGHT


def _handwritten(x: Node, axis: int | Node, weight: Node, bias: Node, *rms_weights: Node) -> Node:
    centred = x - op("mean", x, axis)
    variance = either(op("mean", square(centred), axis), op("variance", x, axis))
    layer = centred * reciprocal_root(variance + EPS)
    rms = x * reciprocal_root(op("mean", square(x), axis) + EPS)
    return either(
        tagged(either(layer * weight + bias, layer * weight, layer), centered=True),
        tagged(either(rms * either(*rms_weights, weight), rms), centered=False),
    )


def norm(x: Node) -> Node:
    layer, rms = (op(name, x, anything("shape"), anything("eps")) for name in ("layer_norm", "rms_norm"))
    weight, bias = optional("weight"), optional("bias")
    return either(
        tagged(either(op("affine", layer, weight, bias), layer * WEIGHT + BIAS, layer * WEIGHT, layer), centered=True),
        tagged(
            either(op("affine", rms, either(_OFFSET_WEIGHT, weight), None), rms * either(_OFFSET_WEIGHT, WEIGHT), rms),
            centered=False,
        ),
        _handwritten(x, -1, WEIGHT, BIAS, _OFFSET_WEIGHT),
    )


def fits(x: Any, shape: Any, weight: Any, bias: Any) -> bool:
    """Whether the norm is over the last axis alone, and neither parameter broadcasts."""
    width = list(x.shape)[-1:]
    if not width or (shape is not None and _extents(shape) != width):
        return False
    return (weight is None or list(weight.shape) == width) and (bias is None or list(bias.shape) == width)


def _extents(shape: Any) -> list[int]:
    return [shape] if isinstance(shape, int) else list(shape)


def _normalise(
    x: Any, centered: bool, weight: Any, bias: Any, eps: float, dtype: Any, weight_offset: float = 0.0
) -> Any:
    if centered:
        return layernorm(x, weight, bias, eps=eps, out_dtype=dtype)
    return rmsnorm(x, weight, eps=eps, weight_offset=weight_offset, out_dtype=dtype)


@fusion("norm", norm(X), replays=True, narrows=True)
def _plain(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    centered: bool,
    eps: float,
    shape: Any = None,
    weight: Any = None,
    bias: Any = None,
    weight_offset: float = 0.0,
) -> Any:
    if not kit.pays("row_norm", layer, x):
        return None
    if not fits(x, shape, weight, bias):
        return _over_several_axes(kit, x, centered, _extents(shape or ()), weight, bias, eps, dtype, weight_offset)
    if (shape is not None and centered) or not kit.is_permuted(x):
        return _normalise(x, centered, weight, bias, eps, dtype, weight_offset)
    if kit.memory_order(x)[-1] == len(x.shape) - 1:
        return in_memory_order(kit, x, lambda rows: _normalise(rows, centered, weight, bias, eps, dtype, weight_offset))
    width = x.shape[-1]
    if centered or shape is not None or weight is None or eps < 0 or width <= 0:
        return None
    # An RMS norm that is written out, across memory. It is a unit vector but for a constant.
    unit = _unit_length(kit, layer, dtype, x, -1, 0.0, eps * width)
    return unit * kit.cast((kit.cast(weight, kit.FLOAT32) + weight_offset) * width**0.5, dtype)


def _over_several_axes(
    kit: Any,
    x: Any,
    centered: bool,
    shape: list[int],
    weight: Any,
    bias: Any,
    eps: float,
    dtype: Any,
    weight_offset: float,
) -> Any:
    parameters = [each for each in (weight, bias) if each is not None]
    if len(shape) < 2 or list(x.shape)[-len(shape) :] != shape or kit.is_permuted(x):
        return None
    if not all(kit.spans(each, shape) for each in parameters):
        return None
    bases = kit.backend.layer_bases
    x, weight, bias = (None if t is None else bases.merge_last_axes(t, len(shape)) for t in (x, weight, bias))
    return bases.split_last_axis(_normalise(x, centered, weight, bias, eps, dtype, weight_offset), shape)


@fusion("norm over channels", _handwritten(X, 1, by_channel(WEIGHT), by_channel(BIAS)))
def _over_channels(
    kit: Any, layer: Any, dtype: Any, x: Any, centered: bool, eps: float, weight: Any = None, bias: Any = None
) -> Any:
    if len(x.shape) != 4 or not kit.pays("row_norm", layer, x):
        return None
    pixels, keeps_channels_last = kit.permuted(x, [0, 2, 3, 1]), kit.backend.is_channels_last(x)
    if not fits(pixels, None, weight, bias) or (kit.is_permuted(x) and not keeps_channels_last):
        return None
    y = kit.permuted(_normalise(pixels, centered, weight, bias, eps, dtype), [0, 3, 1, 2])
    return y if keeps_channels_last else y.contiguous()


@fusion(
    "norm over the last axes", _handwritten(X, anything("axes"), WEIGHT, BIAS), lambda found: found["axes"].value != -1
)
def _over_last_axes(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    centered: bool,
    eps: float,
    axes: int | tuple[int, ...],
    weight: Any = None,
    bias: Any = None,
) -> Any:
    """Axes that are counted from the front, or several, as in a handwritten group norm or instance norm."""
    rank, named = len(x.shape), _extents(axes)
    if sorted([axis if axis >= 0 else axis + rank for axis in named]) != list(range(rank))[-len(named) :]:
        return None
    shape = list(x.shape)[-len(named) :]
    if kit.is_permuted(x) or min(shape) <= 0:  # an extent that a graph does not know is negative
        return None
    return _plain(kit, layer, dtype, x, centered, eps, shape, weight, bias)


_SQUARES = op("sum", square(X), -1)
_INVERSE_LENGTH = either(
    reciprocal_root(either(_SQUARES / anything("count") + EPS, _SQUARES + EPS, _SQUARES)), op("length", X, -1) ** -1
)


@fusion("unit length", op("normalize", X, anything("axis"), number("min_length")), replays=True)
def _unit_length(kit: Any, layer: Any, dtype: Any, x: Any, axis: int, min_length: float, eps: float = 0.0) -> Any:
    rank = len(x.shape)
    if not -rank <= axis < rank or not (min_length == 0 or SHORTEST <= min_length <= LONGEST):
        return None
    if not kit.pays("row_norm", layer, x):
        return None
    options = {"eps": float(eps), "min_length": float(min_length), "out_dtype": dtype}
    after = rank - 1 - (kit.memory_order(x).index(axis % rank) if kit.is_permuted(x) else axis % rank)

    def normalise(ordered: Any) -> Any:
        if after <= 1:
            return l2_normalize(ordered, axis=-1 - after, **options)
        bases = kit.backend.layer_bases
        y = l2_normalize(bases.merge_last_axes(ordered, after), axis=-2, **options)
        return bases.split_last_axis(y, list(ordered.shape)[-after:])

    return in_memory_order(kit, x, normalise) if after <= 1 or all([extent > 0 for extent in x.shape]) else None


_UNIT = X / op("at_least", op("length", X, anything("axis")), anything("min_length"))


@fusion("unit length", either(_UNIT * number("scale"), _UNIT), replays=True)
def _by_length(kit: Any, layer: Any, dtype: Any, x: Any, axis: int, min_length: Any, scale: float = 1) -> Any:
    """`normalize`, written out."""
    unit = _unit_length(kit, layer, dtype, x, axis, min_length) if isinstance(min_length, int | float) else None
    return unit if unit is None or scale == 1 else unit * scale


@fusion("norm by a sum of squares", either(X * _INVERSE_LENGTH * WEIGHT, X * _INVERSE_LENGTH), replays=True)
def _by_sum(kit: Any, layer: Any, dtype: Any, x: Any, eps: float = 0.0, count: Any = 1, weight: Any = None) -> Any:
    """An RMS norm but for a constant. With a count of one it makes unit vectors."""
    if weight is None and isinstance(count, int) and count == 1 and eps >= 0:
        return _unit_length(kit, layer, dtype, x, -1, 0.0, eps)
    if not fits(x, None, weight, None) or kit.is_permuted(x) or not kit.pays("row_norm", layer, x):
        return None
    width = x.shape[-1]
    if not isinstance(count, int | float) or not isinstance(width, int) or count <= 0 or width <= 0 or eps < 0:
        return None
    if count != width:
        scale = (count / width) ** 0.5
        if weight is None:
            weight = kit.backend.stock.zeros([width], x) + scale
        else:
            weight = kit.cast(weight, kit.FLOAT32) * scale
    return rmsnorm(x, weight, eps=eps * count / width, out_dtype=dtype)


@fusion("dropout + norm", norm(shared("kept", dropout(X))), replays=True, narrows=True)
def _after_dropout(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    centered: bool,
    eps: float,
    p: float,
    training: bool,
    shape: Any = None,
    weight: Any = None,
    bias: Any = None,
    weight_offset: float = 0.0,
) -> Any:
    if not (training and p) or not fits(x, shape, weight, bias) or kit.is_permuted(x):
        return None
    if not kit.pays("dropout", layer, x):
        return None
    if centered:
        return ln_dropout(x, weight, bias, p=p, eps=eps, out_dtype=dtype)
    return rn_dropout(x, weight, p=p, eps=eps, weight_offset=weight_offset, out_dtype=dtype)


@fusion(
    "residual + norm",
    norm(output("total", dropped(biased(X)) + RESIDUAL)),
    replays=True,
    narrows=True,
    only_reads=ADDENDS,
    only_for_result=("weight", "bias"),
)
def _after_residual(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    residual: Any,
    centered: bool,
    eps: float,
    total_dtype: Any,
    wants_total: bool,
    shape: Any = None,
    weight: Any = None,
    bias: Any = None,
    weight_offset: float = 0.0,
    input_bias: Any = None,
    view: Any = None,
    p: float = 0.0,
    training: bool = False,
) -> Any:
    x, p = with_view(x, input_bias, view), p if training else 0.0
    if x is None or not fits(x, shape, weight, bias):
        return None
    is_contiguous_anyway = centered and shape is not None and not wants_total
    if not (kit.have_one_shape if is_contiguous_anyway else kit.line_up)(x, residual):
        return None
    if not kit.pays("dropout" if p else "row_norm", layer, x):
        return None
    if residual.dtype != total_dtype and not p and input_bias is None:
        x, residual = residual, x  # the sum has the residual's dtype, so this spares a cast
    residual = kit.cast(residual, total_dtype)
    options: dict[str, Any] = {"p": p, "eps": eps, "return_sum": wants_total, "out_dtype": dtype}
    if input_bias is None and centered:
        return ln_add_dropout(x, residual, weight, bias, **options)
    if input_bias is None:
        return rn_add_dropout(x, residual, weight, weight_offset=weight_offset, **options)
    input_bias = no_wider(kit, input_bias, total_dtype)
    if centered:
        return ln_add_dropout_bias(x, residual, input_bias, weight, bias, **options)
    return rn_add_dropout_bias(x, residual, input_bias, weight, weight_offset=weight_offset, **options)


_OF_SCALED_SUM: dict[str, Any] = {"narrows": True, "only_reads": ("residual",)}


@fusion("layer scale + residual + norm", norm(output("total", LAYER_SCALE_SUM)), is_layer_scale, **_OF_SCALED_SUM)
@fusion("gate + residual + norm", norm(output("total", GATE_SUM)), is_gate, **_OF_SCALED_SUM)
def _after_scaled_sum(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    centered: bool,
    eps: float,
    total_dtype: Any,
    wants_total: bool,
    shape: Any = None,
    weight: Any = None,
    bias: Any = None,
    weight_offset: float = 0.0,
    **summed: Any,
) -> Any:
    total = scaled_sum(kit, layer, total_dtype, x, **summed) if fits(x, shape, weight, bias) else None
    if total is None:
        return None
    y = _normalise(total, centered, weight, bias, eps, dtype, weight_offset)
    return (y, total) if wants_total else y


_SCALED_NORM = norm(X) * (1 + tensor("scale"))


def _scale_is_computed(found: Mapping[str, Any]) -> bool:
    """Gemma's norm has the same form with its weight, and a residual for the shift."""
    return before_casts(found["scale"]).op != "constant"


@fusion("norm + modulation", either(_SCALED_NORM + tensor("shift"), _SCALED_NORM), _scale_is_computed)
def _modulated(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    scale: Any,
    centered: bool,
    eps: float,
    shift: Any = None,
    shape: Any = None,
    weight: Any = None,
    bias: Any = None,
    weight_offset: float = 0.0,
) -> Any:
    if not fits(x, shape, weight, bias) or kit.is_permuted(x) or not kit.pays("row_norm", layer, x):
        return None
    if shift is not None and list(shift.shape) != list(scale.shape):
        return None
    scale, shift = by_sample(scale, x), None if shift is None else by_sample(shift, x)
    if scale is None:
        return None
    if x.shape[0] == 1 and centered and weight is None and bias is None:  # they are then the norm's own parameters
        return layernorm(x, 1 + scale.squeeze(0), None if shift is None else shift.squeeze(0), eps=eps, out_dtype=dtype)
    return modulate(_normalise(x, centered, weight, bias, eps, dtype, weight_offset), scale, shift, out_dtype=dtype)
