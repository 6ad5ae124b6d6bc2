"""The CTC and RNN-T losses, on raw logits. common_kernels/lattice/problem.h says what they make of each sample.

Each gives every sample's loss and their sum or mean, and both are differentiable. Forward does all the work on the
lattice, and what it saves is private to the device that made it.
"""

from .declaration import FOR_BACKWARD, Attr, Axes, Backward, Check, Input, Op, Output, Shape

BLANK = Attr("blank", "int")
MEAN = Attr("mean", "bool", False)
ZERO_INFINITY = Attr("zero_infinity", "bool", False)
CLAMP = Attr("clamp", "float", -1.0)
FASTEMIT = Attr("fastemit_lambda", "float", 0.0)

SAMPLES, FRAMES, CLASSES, LABELS = Axes("samples"), Axes("frames"), Axes("classes"), Axes("labels")
_INTEGERS = ("int32", "int64")
_LENGTHS = tuple(Input(name, (SAMPLES,), _INTEGERS) for name in ("logit_lengths", "target_lengths"))
_RESULTS = tuple(
    Output(name, shape, ("float32",), differentiable=True) for name, shape in (("losses", (SAMPLES,)), ("loss", ()))
)
_BLANK_IS_A_CLASS = Check(
    (CLASSES.extent * -1 <= BLANK) & (CLASSES.extent > BLANK),
    "blank",
    ("name one of the ", CLASSES.extent, " classes"),
    BLANK,
)


def _saved(name: str, shape: Shape, dtype: str = "float32") -> Output:
    return Output(name, shape, (dtype,), produced_if=FOR_BACKWARD)


def _ctc(*, concatenated: bool, time_major: bool) -> Op:
    rows = (FRAMES, SAMPLES) if time_major else (SAMPLES, FRAMES)
    logits = Input("logits", (*rows, CLASSES), differentiable=True)
    targets = Input("targets", (LABELS,) if concatenated else (SAMPLES, LABELS), _INTEGERS)
    # A sample has a column for the blank, and then one for each label.
    columns = Axes("columns", derived=LABELS.extent + (SAMPLES.extent if concatenated else 1))
    own = () if concatenated else (SAMPLES,)
    saved = (
        _saved("stats", (*rows, 2)),
        _saved("occupancy", (*own, FRAMES, columns)),
        _saved("column_classes", (*own, columns), "int32"),
        _saved("spans", (SAMPLES, 2), "int64"),
    )
    return Op(
        name="loss_ctc" + "_concatenated" * concatenated + "_batch_major" * (not time_major),
        kernel="ctc",
        inputs=(logits, targets, *_LENGTHS),
        outputs=(*_RESULTS, *saved),
        attrs=(BLANK, MEAN, ZERO_INFINITY, FOR_BACKWARD),
        checks=(_BLANK_IS_A_CLASS,),
        switches={"time_major": time_major},
        shardable=own,
        backward=Backward(saves=(logits, targets, *saved), attrs=(MEAN,)),
    )


def _rnnt() -> Op:
    cells = (SAMPLES, FRAMES, Axes("positions"))
    logits = Input("logits", (*cells, CLASSES), differentiable=True)
    targets = Input("targets", (SAMPLES, LABELS), _INTEGERS)
    stats = _saved("stats", (*cells, 4))
    return Op(
        name="loss_rnnt",
        kernel="rnnt",
        inputs=(logits, targets, *_LENGTHS),
        outputs=(*_RESULTS, stats),
        attrs=(BLANK, MEAN, CLAMP, FASTEMIT, FOR_BACKWARD),
        checks=(
            _BLANK_IS_A_CLASS,
            Check(CLAMP.equals(CLAMP), "clamp", "be a number", CLAMP),
            Check((FASTEMIT >= 0) & FASTEMIT.is_finite(), "fastemit_lambda", "be finite and not negative", FASTEMIT),
        ),
        shardable=(SAMPLES,),
        backward=Backward(saves=(logits, targets, stats), attrs=(BLANK, MEAN, CLAMP)),
    )


OPS = (*(_ctc(concatenated=joined, time_major=major) for joined in (False, True) for major in (True, False)), _rnnt())
