"""Saved models and C programs hold an op's arguments by position, and its enums and dtypes by number.

The record is what `lightop ops` printed in the last release. Each of its lines must still be printed.
"""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from lightop._core.abi import LIBRARY_FOLDER
from lightop._core.declaration import DTYPES, Attr, Input, Op, Output
from lightop._core.signature import listing
from lightop._ops import FORWARD_OPS, OPS
from lightop._ops.activation import Act
from lightop._ops.common import ALL, WIDTH
from lightop._tools.cli import main

RELEASED = (Path(__file__).parents[1] / "stored" / "op_signatures.txt").read_text().splitlines()
RMSNORM = OPS["rmsnorm"]
NEXT = RMSNORM.forms[-1] + 1


def broken_promises(forward_ops):
    lines = listing([op for forward in forward_ops for op in (forward, forward.gradient) if op])
    return [line for line in RELEASED if line not in lines]


def with_rmsnorm(**changes):
    return [replace(op, **changes) if op is RMSNORM else op for op in FORWARD_OPS]


def test_the_ops_have_only_grown():
    assert broken_promises(FORWARD_OPS) == [], "a new argument needs `since`, and a released one must stay as it is"


def test_growth_breaks_no_promise():
    shift = Input("shift", (WIDTH,), optional=True, differentiable=True, since=NEXT)
    grown = with_rmsnorm(
        inputs=(shift, *RMSNORM.inputs), attrs=(Attr("gain", "float", 0.0, since=NEXT), *RMSNORM.attrs)
    )
    assert broken_promises([*grown, replace(RMSNORM, name="another")]) == []


@pytest.mark.parametrize(
    "changes",
    [
        {"name": "renamed"},
        {"attrs": (*RMSNORM.attrs, Attr("gain", "float", 0.0))},
        {"attrs": RMSNORM.attrs[::-1]},
        {"attrs": (replace(RMSNORM.attrs[0], default=1e-6), *RMSNORM.attrs[1:])},
        {"inputs": (*RMSNORM.inputs, Input("shift", (WIDTH,), optional=True))},
        {"outputs": RMSNORM.outputs[::-1]},
    ],
)
def test_any_other_change_does(changes):
    assert broken_promises(with_rmsnorm(**changes))


X, CACHE = Input("x", (ALL,)), Input("cache", (ALL,), mutable=True)
Y = Output("y", (ALL,), (X,))


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"inputs": (X, Input("more", (ALL,), since=2))}, "earlier programs lack more"),
        ({"attrs": (Attr("more", "int", since=2),)}, "earlier programs lack more"),
        ({"attrs": tuple(Attr(f"a{i}", "int") for i in range(62))}, "at most 62 arguments"),
        ({"outputs": ()}, "must have an output"),
        ({"inputs": (X, replace(CACHE, differentiable=True))}, "cannot be differentiable"),
        ({"inputs": (X, CACHE), "outputs": (replace(Y, produced_if=Attr("on", "bool")),)}, "produce every output"),
        ({"inputs": (X, CACHE), "shardable": (ALL,)}, "cannot be split"),
    ],
)
def test_a_declaration_that_a_framework_would_get_wrong_is_refused(changes, fault):
    with pytest.raises(ValueError, match=fault):
        replace(Op("op", "op", (X,), (Y,)), **changes)


def test_the_header_has_the_same_numbers():
    constants = re.findall(r"LIGHTOP_(\w+) = (\d+)", (LIBRARY_FOLDER / "lightop.h").read_text())
    numbers = {name.lower().removesuffix("_dtype"): int(value) for name, value in constants}
    assert [numbers[name] for name in DTYPES] == list(range(len(DTYPES)))
    assert {name: value for name, value in numbers.items() if name.startswith("act_")} == {
        f"act_{a.name}": a for a in Act
    }


def test_the_command_prints_the_record(capsys):
    assert main(["ops"]) == 0
    assert set(RELEASED) <= set(capsys.readouterr().out.splitlines())
