"""Saved models and C programs name each op's arguments by position, and pickles name classes.

A released line of either record must never change.
"""

import pkgutil
from pathlib import Path

from harness.pickles import ON_RECORD
from lightop._builder.codegen.adapter import torch_schema
from lightop._ops import OPS

RELEASED = Path(__file__).parents[1] / "stored" / "op_signatures.txt"


def test_signatures_are_those_on_record():
    assert sorted(map(torch_schema, OPS.values())) == RELEASED.read_text().splitlines()


def test_what_pickles_name_is_still_there(eager_framework):
    names = [name for name in ON_RECORD if name.split(".")[1] in (eager_framework.framework, "_blocks")]
    assert len(names) >= 3
    assert all(callable(pkgutil.resolve_name(name)) for name in names)
