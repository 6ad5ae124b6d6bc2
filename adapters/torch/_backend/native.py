"""The compiled adapter, and the operators that it registers with PyTorch's dispatcher."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from lightop._builder.adapter import AdapterBuild
from lightop._core.arguments import check_argument_types
from lightop._core.declaration import FOR_BACKWARD
from lightop._ops import OPS

from . import fake

_module = AdapterBuild("torch").import_module()
fake.register("lightop", OPS.values())

# Shortcuts past the dispatcher's parsing of arguments. Each returns None for a call that it does not take.
try_call, try_draw_seed = _module.try_call, _module.try_draw_seed
set_formulas, replaying = _module.set_formulas, _module.replaying
member, is_plain = _module.member, _module.is_plain

lower_weights, is_lowered = _module.lower_weights, _module.is_lowered

OP_INDICES = {name: index for index, name in enumerate(OPS)}
_OVERLOADS = {name: getattr(torch.ops.lightop, name).default for name in OPS}
_OUTPUT_COUNTS = {name: len(op.outputs) for name, op in OPS.items()}
# Callers leave it out, although later forms' arguments follow it.
_FOR_BACKWARD_PLACES = {name: op.arguments.index(FOR_BACKWARD) for name, op in OPS.items() if FOR_BACKWARD in op.attrs}


def dispatch(op: str, arguments: Sequence[object]) -> Any:
    place = _FOR_BACKWARD_PLACES.get(op, len(arguments))
    complete = (*arguments[:place], False, *arguments[place:]) if len(arguments) > place else arguments
    if is_dynamo_compiling():  # from PyTorch 2.14 it would trace the handler, and report that instead of our error
        outputs = _OVERLOADS[op](*complete)
    else:
        try:
            outputs = _OVERLOADS[op](*complete)
        except RuntimeError:
            check_argument_types(OPS[op], arguments, torch.Tensor, torch.dtype)
            raise
    return outputs if _OUTPUT_COUNTS[op] > 1 else (outputs,)[: _OUTPUT_COUNTS[op]]


def list_splits(op: str, inputs: Sequence[Any], outputs: Sequence[Any], attrs: Sequence[Any]) -> Any:
    return _module.splits(OP_INDICES[op], inputs, outputs, attrs)
