"""The router: its float64 formula, and random calls in which rounding cannot change the choice."""

from dataclasses import replace

import numpy as np

from tests.ops.common import NOT_FINITE
from tests.oracle.arrays import Array, random_array
from tests.oracle.autodiff import Variable
from tests.oracle.spec import Spec

_CLEAR_LEAD = 2.0**-18  # of a key's size


def _best(keys, count):
    """Their places, and whether each row's are beyond doubt. NaN ranks first, and a tie goes to the lower place."""
    keys = np.where(np.isnan(keys), np.inf, keys.clip(-3e38, None))
    order = np.argsort(-keys, -1, kind="stable")
    leaders = np.take_along_axis(keys, order[..., : count + 1], -1)
    gaps = leaders[..., :-1] - leaders[..., 1:]
    return order[..., :count], ~((gaps > 0) & (gaps < _CLEAR_LEAD * (np.abs(leaders[..., 1:]) + 0.1))).any(-1)


def choice(logits, bias, *, top_k, score, groups, top_groups, group_top_k, **_):
    """The ids, and whether each row's are beyond doubt."""
    has_groups = top_groups not in (None, groups)
    if bias is None and not has_groups:
        return _best(logits, top_k)[0], np.ones(logits.shape[:-1], bool)
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    keys = 1 / (1 + np.exp(-logits)) if score == "sigmoid" else exponentials / exponentials.sum(-1, keepdims=True)
    keys, groups_are_sure = keys + (0 if bias is None else bias), True
    if has_groups:
        grouped = keys.reshape(*keys.shape[:-1], groups, keys.shape[-1] // groups)
        best, groups_are_sure = _best(np.sort(grouped, -1)[..., -group_top_k:].sum(-1), top_groups)
        is_open = (best[..., None] == np.arange(groups)).any(-2)
        keys = np.where(is_open[..., None], grouped, -np.inf).reshape(keys.shape)
    ids, is_sure = _best(keys, top_k)
    return ids, is_sure & groups_are_sure


def _softmax(x):
    exponentials = (x - Variable(x.data.value.max(-1, keepdims=True))).apply("exp")
    return exponentials * exponentials.sum(-1) ** -1


def _route(_mask, logits, bias=None, *, normalize, scale, out_dtype=None, **options):
    ids, _ = choice(logits.data.value, bias and bias.data.value, **options)
    chosen = (*np.indices(ids.shape)[:-1], ids)
    if options["score"] == "softmax":
        weights = _softmax(logits[chosen]) if normalize else _softmax(logits)[chosen]
    else:
        weights = logits[chosen].apply("sigmoid")
        weights = weights * (weights.sum(-1) + 1e-20) ** -1 if normalize else weights
    return [(weights * scale, out_dtype or "float32")]


class _RouterSpec(Spec):
    def draw(self, rng, shape, options, dtype_of, without):
        logits, bias = random_array(rng, shape, dtype_of("logits")), random_array(rng, shape[-1:], dtype_of("bias"))
        bias = None if "bias" in without else Array.of(bias.values / 16, bias.dtype)
        with np.errstate(all="ignore"):
            while not (is_sure := choice(logits.values, bias and bias.values, **options)[1]).all():
                others = random_array(rng, shape, logits.dtype).values
                logits = replace(logits, values=np.where(is_sure[..., None], logits.values, others))
        return {"logits": logits} | ({"bias": bias} if bias else {})


def _fit_options(shape, options):
    experts = shape[-1]
    groups = max(count for count in range(1, options["groups"] + 1) if experts % count == 0)
    top_groups = options["top_groups"] and min(options["top_groups"], -(-groups // 2))
    size = experts // groups
    return {
        **{"groups": groups, "top_groups": top_groups, "group_top_k": min(options["group_top_k"], size)},
        "top_k": min(options["top_k"], size * (top_groups or groups)),
    }


def attributes(options):
    return options | {"score": ("softmax", "sigmoid").index(options["score"]), "top_groups": options["top_groups"] or 0}


def _meet_checks(drawer, known):
    if "groups" in known:
        known["experts"] = (max(known["groups"], 1) * 8,)


GROUPED = {"score": "sigmoid", "groups": 8, "top_groups": 3, "group_top_k": 2, "scale": 2.5}
# A GPU gives a row 1 to 32 lanes, and holds up to 1,024 keys a row in shared memory.
MOE_ROUTE = _RouterSpec(
    name="moe_route",
    reference=_route,
    tensor_shapes=None,
    results=1,
    shapes=((3, 5, 40), (4, 1), (7, 3), (2, 3, 2, 2, 8), (19,), (300, 96), (33, 256), (5, 1023), (3, 2056)),
    empty_shapes=((0, 8), (2, 0, 5)),
    large_shapes={"cpu": ((70001, 4), (130, 2052)), "cuda": ((700_001, 4), (20_000, 128), (17_000, 1032))},
    optional=("bias",),
    constants={"bias": None},
    options={"top_k": 4, "score": "softmax", "normalize": True, "scale": 1.0}
    | {"groups": 1, "top_groups": None, "group_top_k": 1},
    variants=(
        *({"top_k": count} for count in (1, 40)),
        {"score": "sigmoid", "normalize": False},
        {"groups": 4, "top_groups": 2, "scale": -0.5},
        {"out_dtype": "bfloat16"},
        {"score": "sigmoid", "top_k": 7},
    ),
    forms=({}, {"normalize": False}, GROUPED),
    fit_options=_fit_options,
    bad_options={"top_k": (0, 41), "scale": NOT_FINITE, "groups": (0, 7), "top_groups": (-1, 2), "group_top_k": (0, 3)},
    activations_kept=1.1,  # the logits, and four ids for each row of 136
    lower=lambda case: ("moe_route", attributes(case.options)),
    likely_attributes={"top_k": (1, 2), "groups": (1, 2), "top_groups": (0, 1), "group_top_k": (1, 2), "score": (0, 1)},
    meet_checks=_meet_checks,
)
SPECS = (MOE_ROUTE,)
