"""Cross-entropy: its float64 formula, random calls, and the shapes that reach each path of the kernels."""

from dataclasses import replace
from math import inf

import numpy as np

from tests.ops.common import BAD_EPSILONS, BAD_SHARES
from tests.oracle.arrays import Array, random_array
from tests.oracle.autodiff import Variable
from tests.oracle.spec import Spec

OPTIONS = {"ignore_index": -100, "reduction": "none", "label_smoothing": 0.0, "softcap": None, "z_loss": 0.0}
EVERYTHING = {"label_smoothing": 0.125, "softcap": 3.0, "z_loss": 2.0**-6}


def row_losses(logits, targets, ignore_index, label_smoothing, softcap, z_loss):
    classes, counts = logits.shape[-1], (targets != ignore_index)[..., None]
    if classes == 0:
        return logits.sum(-1).reshape(targets.shape)
    logits = logits.where(counts, 0)
    logits = (logits * (1 / softcap)).apply("tanh") * softcap if softcap else logits
    largest = logits.data.value.max(-1, keepdims=True)
    shifted = logits - Variable(largest)
    log_sum = shifted.apply("exp").sum(-1).apply("log")
    columns = targets.astype(np.int64).clip(0, classes - 1)[..., None]
    losses = log_sum - shifted[(*np.indices(columns.shape)[:-1], columns)]
    if label_smoothing:
        losses = losses * (1 - label_smoothing) + (log_sum + largest - logits.mean(-1)) * label_smoothing
    if z_loss:
        losses = losses + (log_sum + largest) ** 2 * z_loss
    is_class = (targets >= 0) & (targets < classes)
    return (losses * np.where(counts, np.where(is_class, 1, np.nan)[..., None], 0)).reshape(targets.shape)


def reduced(losses, targets, reduction, ignore_index, both=False):
    """The declared ops give both each row's loss and their sum. The functions return one of them, or the mean."""
    total, count = losses.sum(*range(len(losses.shape))).reshape(()), (targets != ignore_index).sum()
    results = {"none": losses, "sum": total, "mean": total * (1 / count if count else np.nan)}
    return [(results[name], "float32") for name in (("none", "sum") if both else (reduction,))]


def _cross_entropy(_mask, logits, targets, *, reduction, both=False, **options):
    losses = row_losses(logits, targets.data.value, **options)
    return reduced(losses, targets.data.value, reduction, options["ignore_index"], both)


def random_targets(rng, shape, classes, ignore_index, dtype="int64"):
    """A fifth are ignored, but not the first."""
    is_ignored = (rng.random(shape) < 0.2) & (np.arange(np.prod(shape, dtype=int)).reshape(shape) > 0) | (classes == 0)
    return Array.of(np.where(is_ignored, ignore_index, rng.integers(0, max(classes, 1), shape)), dtype)


class _LossSpec(Spec):
    def draw(self, rng, shape, options, dtype_of, without):
        logits, integers = random_array(rng, shape, dtype_of("logits"), mean=0.25), ("int64", "int32")[shape[-1] % 2]
        targets = random_targets(rng, shape[:-1], shape[-1], options["ignore_index"], integers)
        return {"logits": replace(logits, values=2 * logits.values), "targets": targets}


def _with_both_results(case):
    grads = case.grads
    if len(grads) == 1:
        grads = (*grads, None) if case.options["reduction"] == "none" else (None, *grads)
    return replace(case.with_options(both=True), grads=grads)


def attributes(options):
    given = {name: value for name, value in options.items() if name not in ("both", "reduction")}
    return given | {"softcap": given["softcap"] or 0.0}


_LIKELY = {
    **{"ignore_index": (-100, 0, 1), "label_smoothing": (0.0, 0.1), "softcap": (0.0, 30.0), "z_loss": (0.0, 1e-4)},
    "class_count": (1, 7, 100),
}
# A GPU's team has 1 to 1,024 threads with 8 chunks of 16 bytes each. The CPU has tiles of 2,048 classes.
CROSS_ENTROPY = _LossSpec(
    name="cross_entropy",
    reference=_cross_entropy,
    tensor_shapes=None,
    shapes=(
        (3, 5, 40),
        (4, 1),
        (7, 3),
        (2, 3, 2, 2, 17),
        (19,),
        (300, 96),
        (33, 255),
        (5, 2311),
        (3, 8193),
        (2, 20_000),
    ),
    empty_shapes=((0, 8), (2, 0, 5), (3, 0)),
    large_shapes={
        "cpu": ((70001, 3), (130, 2052), (3, 70_001)),
        "emulated": ((2100, 3), (520, 300), (2, 70_001)),
        "cuda": ((1_100_001, 3), (2_500, 1000), (520, 17_001), (9, 262_144), (7, 50_257), (3, 1_000_003)),
    },
    constants={"targets": None},
    options=OPTIONS,
    variants=(
        *({"ignore_index": index} for index in (0, 2**20)),
        *({"label_smoothing": share} for share in (0.25, 1.0)),
        *({"softcap": cap} for cap in (0.5, 30.0)),
        {"z_loss": 0.125},
        {"reduction": "sum"},
    ),
    forms=({}, {"reduction": "sum", **EVERYTHING}),
    bad_options={"label_smoothing": BAD_SHARES, "softcap": (-0.5, inf), "z_loss": BAD_EPSILONS},
    activations_kept=1.05,  # the logits, and 16 bytes for each row of 136 classes
    split_axes=None,
    as_declared=_with_both_results,
    lower=lambda case: ("cross_entropy", attributes(case.options)),
    likely_attributes=_LIKELY,
)
# No function is just one of these. test_c_abi.py checks them against the cases above.
_STEPS = (
    "cross_entropy_in_place",
    "cross_entropy_terms",
    "cross_entropy_of_terms",
    "cross_entropy_terms_in_place",
    "cross_entropy_scale",
)
SPECS = (CROSS_ENTROPY, *(Spec(name, None, None, generic=False, likely_attributes=_LIKELY) for name in _STEPS))


def _linear(_mask, x, weight, targets, bias=None, *, max_extra_bytes, **options):
    logits = (x.reshape((*x.shape[:-1], 1, x.shape[-1])) * weight).sum(-1).reshape((*x.shape[:-1], weight.shape[0]))
    return _cross_entropy(_mask, logits if bias is None else logits + bias, targets, **options)


class _LinearSpec(Spec):
    def draw(self, rng, shape, options, dtype_of, without):
        *rows, width, classes = shape
        weight = random_array(rng, (classes, width), dtype_of("weight"))
        tensors = {
            "x": random_array(rng, (*rows, width), dtype_of("x")),
            "weight": replace(weight, values=weight.values / 2),
            "targets": random_targets(rng, tuple(rows), classes, options["ignore_index"]),
            "bias": random_array(rng, (classes,), dtype_of("bias")),
        }
        return {name: array for name, array in tensors.items() if name not in without}


# Its shapes are those of x, and then the classes. It runs on the frameworks' matmuls, so the C ABI has no such op.
LINEAR = _LinearSpec(
    name="linear_cross_entropy",
    reference=_linear,
    tensor_shapes=None,
    shapes=((3, 110, 4, 75),),
    optional=("bias",),
    constants={"targets": None},
    options=OPTIONS | {"max_extra_bytes": 2**30},
)
