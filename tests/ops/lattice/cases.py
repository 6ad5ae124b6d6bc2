"""The CTC and RNN-T losses: random calls, and the shapes that reach each path of the kernels."""

import functools
import itertools
import math
import zlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from tests.ops.lattice import oracle
from tests.oracle.arrays import Array, random_array
from tests.oracle.spec import Case, Layer, Spec

REDUCTIONS = ("none", "sum", "mean")
INTEGERS = ("targets", "logit_lengths", "target_lengths")


class Batch(NamedTuple):
    samples: int
    frames: int
    labels: int
    classes: int
    concatenated: bool = False  # CTC's targets

    def __str__(self):
        return "x".join(map(str, self[:4]))


def _batches(*shapes):
    return tuple(itertools.starmap(Batch, shapes))


def _every_other_concatenated(batches):
    return tuple(batch._replace(concatenated=index % 2 == 1) for index, batch in enumerate(batches))


# The GPU gives a row 2 to 32 lanes of 16-byte chunks, and prefetches 8 steps. Its strips have up to 1,024 labels.
# The CPU has vectors of 2 to 8 labels, and tiles of 8,192 classes.
_WIDTHS = (2, 3, 8, 15, 16, 33, 64, 100, 129, 256, 520, 1031)
CTC_BATCHES = _batches(
    *((4, 12, 4, 7), (3, 7, 3, 4), (1, 1, 1, 2), (2, 3, 0, 1), (2, 8, 6, 30), (3, 9, 7, 29), (2, 17, 14, 40)),
    *((2, 41, 31, 12), (2, 40, 32, 50), (3, 90, 65, 9), (37, 5, 2, 6)),
    *((2, 5, 2, width) for width in _WIDTHS),
)
RNNT_BATCHES = _batches(
    *((4, 6, 4, 7), (1, 1, 1, 2), (2, 3, 0, 1), (3, 1, 7, 4), (2, 7, 1, 30), (3, 9, 8, 29), (2, 17, 3, 40)),
    *((2, 4, 31, 12), (2, 40, 32, 5), (3, 3, 65, 9), (37, 3, 2, 6)),
    *((2, 3, 2, width) for width in _WIDTHS),
)
_WIDE = _batches((2, 4, 3, 8192), (2, 5, 3, 20_001))
_MANY = _batches((1100, 4, 2, 5), (66_000, 3, 2, 4))
LARGE_CTC_BATCHES = {
    "cpu": (*_WIDE, Batch(60, 120, 30, 24), Batch(3, 400, 300, 29)),
    "emulated": (_WIDE[1], Batch(1100, 2, 1, 3), Batch(1, 1050, 1030, 200)),
    "cuda": (
        *(*_WIDE, *_MANY, *reversed(_MANY), Batch(60, 120, 30, 240), Batch(4, 200, 40, 5000), Batch(2, 6, 3, 140_001)),
        *_batches((3, 400, 255, 29), (3, 700, 513, 29), (2, 1100, 1023, 50), (2, 1100, 1024, 50)),
        *_batches((3, 1200, 1025, 50), (2, 2300, 2049, 30), (2, 1700, 1100, 3)),
    ),
}
LARGE_RNNT_BATCHES = {
    "cpu": (*_WIDE, Batch(4, 100, 30, 16), Batch(3, 20, 300, 9)),
    "emulated": (_WIDE[1], Batch(1100, 1, 1, 3), Batch(1, 3, 1030, 3)),
    "cuda": (
        *(*_WIDE, *_MANY, Batch(4, 100, 30, 128), Batch(3, 30, 20, 4000), Batch(2, 3, 2, 140_001)),
        *_batches((3, 40, 255, 9), (3, 300, 513, 4), (2, 9, 1023, 5), (2, 17, 1024, 5)),
        *_batches((3, 1, 1025, 5), (2, 50, 2049, 6), (2, 1100, 1100, 3)),
    ),
}


def _returned(results, reduction, both):
    """The declared ops give both each sample's loss and their reduction. The functions return one."""
    return results if both else [results[reduction != "none"]]


def _with_both_results(case):
    grads = case.grads
    if len(grads) == 1:
        grads = (*grads, None) if case.options["reduction"] == "none" else (None, *grads)
    return replace(case.with_options(both=True), grads=grads)


def _ctc(
    _mask, logits, targets, logit_lengths, target_lengths, *, blank, reduction, zero_infinity, time_major, both=False
):
    labels, frames, lengths = (each.data.value for each in (targets, logit_lengths, target_lengths))
    labels = oracle.padded(labels, lengths) if labels.ndim == 1 else labels
    logits = logits.moveaxis(0, 1) if time_major else logits
    losses = oracle.ctc(logits, labels, frames, lengths, blank % logits.shape[2], zero_infinity)
    return _returned(oracle.reduced(losses, reduction == "mean", lengths), reduction, both)


def _rnnt(
    _mask, logits, targets, logit_lengths, target_lengths, *, blank, reduction, clamp, fastemit_lambda, both=False
):
    integers = (each.data.value for each in (targets, logit_lengths, target_lengths))
    losses = oracle.rnnt(logits, *integers, blank % logits.shape[3], clamp, fastemit_lambda)
    return _returned(oracle.reduced(losses, reduction == "mean"), reduction, both)


def _lower(case):
    attrs = {name: value for name, value in case.options.items() if name != "both"}
    attrs["mean"] = attrs.pop("reduction") == "mean"
    if case.spec.name == "loss_rnnt":
        return "loss_rnnt", attrs
    concatenated = len(case.tensors["targets"].shape) == 1
    return "loss_ctc" + "_concatenated" * concatenated + "_batch_major" * (not attrs.pop("time_major")), attrs


class _LossSpec(Spec):
    def draw(self, rng, batch, options, dtype_of, without):
        case = random_case(self, batch, dtype=dtype_of("logits"), blank=options["blank"])
        case = concatenated(case) if batch.concatenated else case
        return (time_major(case) if options.get("time_major") else case).tensors


def _batch_like(shape):
    *leading, rows, width = shape
    return Batch(min(math.prod(leading) if leading else 4, 12), min(rows, 90), 4, width)


def _spec(name, reference, options, variants, **fields):
    return _LossSpec(
        name=name,
        reference=reference,
        tensor_shapes=None,
        empty_shapes=(Batch(0, 3, 2, 5),),
        shape_like=_batch_like,
        constants=dict.fromkeys(INTEGERS),
        own_extents=("targets",),
        options={"blank": 0, "reduction": "none"} | options,
        variants=(*({"blank": blank} for blank in (3, 6, -1, -7)), {"reduction": "sum"}, *variants),
        split_axes=None,
        exact_specials=True,
        as_declared=_with_both_results,
        lower=_lower,
        likely_attributes={"blank": (0, -1, 1), "clamp": (-1.0, 0.1)},
        **fields,
    )


_CLASSES = st.integers(7, 70)
CTC = _spec(
    "loss_ctc",
    _ctc,
    options={"zero_infinity": False, "time_major": False},
    variants=({"zero_infinity": True}, {"time_major": True}),
    forms=({}, {"time_major": True, "reduction": "mean"}),
    bad_options={"blank": (7, -8)},
    shapes=_every_other_concatenated(CTC_BATCHES),
    large_shapes={device: _every_other_concatenated(batches) for device, batches in LARGE_CTC_BATCHES.items()},
    shape_strategy=st.builds(Batch, st.integers(1, 5), st.integers(1, 40), st.integers(0, 20), _CLASSES, st.booleans()),
    layers=(Layer("CTCLoss", ("logits", *INTEGERS), options={"reduction": "mean", "time_major": True}),),
    activations_kept=1.1,  # the logits, and 28 bytes for each row of 136 classes
)
RNNT = _spec(
    "loss_rnnt",
    _rnnt,
    options={"clamp": -1.0, "fastemit_lambda": 0.0},
    variants=(
        {"clamp": 0.0625},
        {"fastemit_lambda": 0.25},
        {"reduction": "mean", "clamp": 0.25, "fastemit_lambda": 0.125},
    ),
    forms=({}, {"reduction": "mean"}),
    bad_options={"blank": (7, -8), "clamp": (math.nan,), "fastemit_lambda": (-0.5, math.inf, math.nan)},
    shapes=RNNT_BATCHES,
    large_shapes=LARGE_RNNT_BATCHES,
    shape_strategy=st.builds(
        Batch, st.integers(1, 4), st.integers(1, 12), st.integers(0, 10), _CLASSES, st.just(False)
    ),
    layers=(Layer("RNNTLoss", ("logits", *INTEGERS), options={"reduction": "mean"}),),
    activations_kept=1.05,  # the logits, and 16 bytes for each such row
)
SPECS = CTC, RNNT
LOSS_LAYERS = {layer.name: spec.name for spec in SPECS for layer in spec.layers}


def given_case(spec, logits, targets, logit_lengths, target_lengths, *, dtype="float32", integers="int32", **options):
    tensors = {"logits": Array.of(logits, dtype)}
    for name, values in zip(INTEGERS, (targets, logit_lengths, target_lengths), strict=True):
        tensors[name] = Array.of(values, integers)
    options = spec.options | options
    each = random_array(np.random.default_rng(1), (len(logit_lengths),), mean=0.5)
    return Case(spec, tensors, options, (each if options["reduction"] == "none" else Array.of(-1.75),), ("logits",))


def random_case(spec, batch=None, *, spread=2.0, **options):
    """A ragged batch-major call whose first sample is the longest. Padding holds NaN and labels that are no class."""
    samples, frames, labels, classes = batch = (batch or spec.shapes[0])[:4]
    rng = np.random.default_rng(zlib.crc32(repr((spec.name, batch)).encode()))
    blank = options.get("blank", 0) % classes
    targets = (blank + rng.integers(1, max(classes, 2), (samples, labels))) % classes
    own_frames = rng.integers(min(frames, 1), frames + 1, samples)
    own_labels = rng.integers(0, labels + 1, samples)
    own_frames[:1], own_labels[:1] = frames, labels
    if spec is CTC:  # as many labels as fit, with a blank between repeats
        needed = np.cumsum(1 + (np.diff(targets, prepend=-1) == 0), 1)
        own_labels = np.minimum(own_labels, (needed <= own_frames[:, None]).sum(1))
    targets = np.where(
        np.arange(labels) < own_labels[:, None], targets, rng.choice([-7, classes, blank], targets.shape)
    )
    live = np.arange(frames) < own_frames[:, None]
    if spec is RNNT:
        live = live[..., None] & (np.arange(labels + 1) <= own_labels[:, None, None])
    logits = np.where(live[..., None], spread * rng.standard_normal((*live.shape, classes)), np.nan)
    return given_case(spec, logits, targets, own_frames, own_labels, **options)


def changed(case, name, index, value):
    array = case.tensors[name]
    values = array.values.copy()
    values[index] = value
    return case.with_tensors(**{name: Array.of(values, array.dtype, array.layout)})


def time_major(case):
    logits = case.tensors["logits"]
    return case.with_tensors(logits=replace(logits, values=logits.values.swapaxes(0, 1))).with_options(time_major=True)


def concatenated(case):
    targets, lengths = case.tensors["targets"], case.tensors["target_lengths"].values
    used = np.arange(targets.shape[1]) < lengths[:, None]
    return case.with_tensors(targets=replace(targets, values=targets.values[used]))


def each_form(case):
    """The same batch for each of the ops that can take it."""
    return [case, time_major(concatenated(case)), time_major(case), concatenated(case)] if case.spec is CTC else [case]


# The drivers share these cases, and so their answers.
long_case = functools.cache(random_case)
