"""Saved models and C programs name each op's arguments by position.

A released line of the record must never change.
"""

from pathlib import Path

from lightop._builder.codegen.adapter import torch_schema
from lightop._ops import OPS

RELEASED = Path(__file__).parents[1] / "stored" / "op_signatures.txt"


def test_signatures_are_those_on_record():
    assert sorted(map(torch_schema, OPS.values())) == RELEASED.read_text().splitlines()
