"""The rotary embedding together with the write to a cache of keys and values, for `generate`. It has no function."""

from lightop._core.declaration import Attr, Axes, Check, Input, Op

from .ops import (
    BATCH,
    COS,
    DEPTH,
    HEADS,
    INTERLEAVED,
    K_HEADS,
    NORM_ATTRS,
    NORM_CHECKS,
    POSITIONS,
    SIN,
    TABLES_FIT,
)


def _declared() -> Op:
    """Writes the embeddings to y_q and y_k. Position p of y_k and of v also goes to `slot + p` of keys and of values.

    A position that has no such slot is left out. y_q and y_k are inputs so that a caller may hand them on beforehand.
    """
    slots, v_depth, normalises = Axes("slots"), Axes("v_depth"), Attr("normalises", "bool", False)
    q, k = Input("q", (BATCH, HEADS, POSITIONS, DEPTH)), Input("k", (BATCH, K_HEADS, POSITIONS, DEPTH))
    v = Input("v", (BATCH, K_HEADS, POSITIONS, v_depth))
    weights = [Input(f"{name}_weight", (DEPTH,), optional=True) for name in "qk"]
    y_q, y_k = Input("y_q", q.shape, mutable=True), Input("y_k", k.shape, mutable=True)
    keys = Input("keys", (BATCH, K_HEADS, slots, DEPTH), mutable=True, dtype_of=y_k)
    values = Input("values", (BATCH, K_HEADS, slots, v_depth), mutable=True, dtype_of=v)
    need_a_norm = (Check(normalises | w.is_absent, w.name, "be absent without a norm", w.elements) for w in weights)
    return Op(
        name="rope_append",
        kernel="rope_append",
        inputs=(q, k, v, COS, SIN, *weights, Input("slot", (1,), ("int64",)), y_q, y_k, keys, values),
        outputs=(),
        attrs=(INTERLEAVED, normalises, *NORM_ATTRS),
        checks=(*TABLES_FIT, *NORM_CHECKS, *need_a_norm),
        switches={"batch_axis": 0, "head_axis": 1},
    )


OPS = (_declared(),)
