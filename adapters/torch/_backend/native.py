"""The compiled adapter, and the operators that it registers with PyTorch's dispatcher."""

from collections.abc import Sequence
from typing import Any

import torch

from lightop._builder.adapter import AdapterBuild
from lightop._core.arguments import check_argument_types
from lightop._ops import OPS

from . import fake

_module = AdapterBuild("torch").import_module()
fake.register("lightop", OPS.values())

# Shortcuts past the dispatcher's parsing of arguments. Each returns None for a call that it does not take.
try_call, try_draw_seed = _module.try_call, _module.try_draw_seed

OP_INDICES = {name: index for index, name in enumerate(OPS)}
_OVERLOADS = {name: getattr(torch.ops.lightop, name).default for name in OPS}
_HAVE_ONE_OUTPUT = frozenset(name for name, op in OPS.items() if len(op.outputs) == 1)


def dispatch(op: str, arguments: Sequence[object]) -> Any:
    try:
        outputs = _OVERLOADS[op](*arguments)
    except RuntimeError:
        check_argument_types(OPS[op], arguments, torch.Tensor, torch.dtype)
        raise
    return (outputs,) if op in _HAVE_ONE_OUTPUT else outputs


def list_splits(op: str, inputs: Sequence[Any], outputs: Sequence[Any], attrs: Sequence[Any]) -> Any:
    return _module.splits(OP_INDICES[op], inputs, outputs, attrs)
