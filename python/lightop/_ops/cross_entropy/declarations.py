"""The ops behind `cross_entropy` and `linear_cross_entropy`. common_kernels/cross_entropy/problem.h explains them.

A mean is `loss / count`. The division is the caller's, because on split tensors each of the two is a partial sum.
"""

from typing import NamedTuple

from lightop._core.declaration import FOR_BACKWARD, Attr, Axes, Backward, Check, Input, Op, Output
from lightop._ops.common import ALL, OUT_DTYPE, ROWS

IGNORE_INDEX = Attr("ignore_index", "int", -100)
LABEL_SMOOTHING, SOFTCAP, Z_LOSS = (Attr(name, "float", 0.0) for name in ("label_smoothing", "softcap", "z_loss"))
CLASS_COUNT = Attr("class_count", "int")


class Objective(NamedTuple):
    """The attributes of the op `cross_entropy`. A cap of zero is none."""

    ignore_index: int
    label_smoothing: float
    softcap: float
    z_loss: float


_OBJECTIVE = (IGNORE_INDEX, LABEL_SMOOTHING, SOFTCAP, Z_LOSS)
_SMOOTHING_IS_A_SHARE = Check(
    (LABEL_SMOOTHING >= 0) & (LABEL_SMOOTHING <= 1), "label_smoothing", "be between 0 and 1", LABEL_SMOOTHING
)
_CAP_IS_USABLE, _Z_LOSS_IS_USABLE = (
    Check((attr >= 0) & attr.is_finite(), attr.name, "be finite and not negative", attr) for attr in (SOFTCAP, Z_LOSS)
)

INTEGERS = ("int32", "int64")
CLASSES = Axes("classes")
PARTS = Axes("parts", groups=CLASSES)
LOGITS = Input("logits", (ROWS, CLASSES), differentiable=True)
_OVERWRITTEN = Input("logits", LOGITS.shape, mutable=True)
TARGETS = Input("targets", (ROWS,), INTEGERS)
RESULTS = (
    Output("losses", (ROWS,), ("float32",), differentiable=True),
    Output("loss", (), ("float32",), differentiable=True),
    Output("count", (), ("float32",)),  # of the rows that are not ignored
)
# Each row's largest logit, and the sum of its exponentials about that.
STATS = Output("stats", (ROWS, 2), ("float32",), produced_if=FOR_BACKWARD)

# Split along with the logits, these two tell a rank which classes it has, and how many parts to cut them into. The
# classes are consecutive, and the parts' ids are not read.
CLASS_IDS, PART_IDS = Input("class_ids", (CLASSES,), INTEGERS), Input("part_ids", (PARTS,), INTEGERS)
# Of each part: the largest logit, the sum of the exponentials about that, the target's logit or 0, and the logits' sum.
TERMS = Output("terms", (ROWS, PARTS, 4), ("float32",), differentiable=True)
GIVEN_TERMS = Input("terms", (ROWS, Axes("parts"), 4), ("float32",), differentiable=True)
_OF_TERMS = (CLASS_COUNT, IGNORE_INDEX, LABEL_SMOOTHING, Z_LOSS)

OPS = (
    Op(
        name="cross_entropy",
        kernel="cross_entropy",
        inputs=(LOGITS, TARGETS),
        outputs=(*RESULTS, STATS),
        attrs=(*_OBJECTIVE, FOR_BACKWARD),
        checks=(_SMOOTHING_IS_A_SHARE, _CAP_IS_USABLE, _Z_LOSS_IS_USABLE),
        shardable=(ROWS,),
        backward=Backward(saves=(LOGITS, TARGETS, STATS), attrs=_OBJECTIVE),
    ),
    # Overwrites each row with the gradient of its loss.
    Op(
        name="cross_entropy_in_place",
        kernel="cross_entropy_in_place",
        inputs=(_OVERWRITTEN, TARGETS),
        outputs=(Output("losses", (ROWS,), ("float32",)),),
        attrs=_OBJECTIVE,
        checks=(_SMOOTHING_IS_A_SHARE, _CAP_IS_USABLE, _Z_LOSS_IS_USABLE),
    ),
    # Scales and rounds, in one pass, a gradient that was made before the incoming one was known.
    Op(
        name="cross_entropy_scale",
        kernel="cross_entropy_scale",
        inputs=(Input("x", (ALL,), ("float32",)), Input("factor", (), ("float32",))),
        outputs=(Output("y", (ALL,), (OUT_DTYPE, "float32")),),
        attrs=(OUT_DTYPE,),
    ),
    # These two are the first op in halves, for logits that are never in one place.
    Op(
        name="cross_entropy_terms",
        kernel="cross_entropy_terms",
        inputs=(LOGITS, TARGETS, CLASS_IDS, PART_IDS),
        outputs=(TERMS,),
        attrs=(IGNORE_INDEX, SOFTCAP),
        checks=(_CAP_IS_USABLE, Check(PARTS.extent >= 1, "part_ids", "have at least 1 element", PARTS.extent)),
        shardable=(ROWS, CLASSES),
        backward=Backward(saves=(LOGITS, TARGETS, CLASS_IDS, PART_IDS, TERMS), attrs=(IGNORE_INDEX, SOFTCAP)),
    ),
    Op(
        name="cross_entropy_of_terms",
        kernel="cross_entropy_of_terms",
        inputs=(GIVEN_TERMS, TARGETS),
        outputs=RESULTS,
        attrs=_OF_TERMS,
        checks=(_SMOOTHING_IS_A_SHARE, _Z_LOSS_IS_USABLE),
        shardable=(ROWS,),
        backward=Backward(saves=(GIVEN_TERMS, TARGETS), attrs=_OF_TERMS),
    ),
    # The gradient op of the first half, writing over the logits.
    Op(
        name="cross_entropy_terms_in_place",
        kernel="cross_entropy_terms_backward",
        inputs=(
            _OVERWRITTEN,
            TARGETS,
            CLASS_IDS,
            *(Input(n, TERMS.shape, ("float32",)) for n in ("terms", "grad_terms")),
        ),
        outputs=(),
        attrs=(IGNORE_INDEX, SOFTCAP),
        checks=(_CAP_IS_USABLE, Check(PARTS.extent >= 1, "terms", "have at least 1 part", PARTS.extent)),
    ),
)
