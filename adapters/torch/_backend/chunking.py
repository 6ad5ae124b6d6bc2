"""Runs the loops of `linear_cross_entropy` on PyTorch.

A loop is one operator, so a compiler neither unrolls it for one number of tokens, nor keeps the logits that it drops.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from lightop._core.chunking import Chunking
from lightop._ops.cross_entropy.declarations import Objective
from lightop._ops.cross_entropy.schedules import ByClasses, ByTokens

from .operators import stock
from .tracing import is_exporting

_LOOPING_TYPES = ("Tensor", "Parameter", "DTensor", "AsyncCollectiveTensor", "NoneType")
_ALIGNED_ROW = 64  # elements. cuBLAS has only slow kernels for rows that begin at odd addresses


class TorchChunking(Chunking):
    def can_loop(self, tensors: Sequence[Any]) -> bool:
        if torch.compiler.is_dynamo_compiling():
            return not _are_functorch_transforms_active()
        is_transformed = _are_functorch_transforms_active() or forward_ad._current_level >= 0 or is_exporting()
        return not is_transformed and (is_compiling() or all(type(t).__name__ in _LOOPING_TYPES for t in tensors))

    def can_hold(self) -> bool:
        return not is_compiling()

    def can_wait(self, tensor: Tensor) -> bool:
        return not is_compiling() and tensor.is_cuda and not torch.cuda.is_current_stream_capturing()

    def differentiated(self, schedule: Any, tensors: Sequence[Any]) -> Any:
        wanted = [t is not None and t.requires_grad and torch.is_grad_enabled() for t in tensors[:3]]
        keeps = tensors[4] is not None and schedule.keeps_logits
        return _forward(*tensors, *wanted, *schedule.objective, schedule.budget, keeps)[0]

    def empty(self, shape: Sequence[int], dtype: torch.dtype, beside: Tensor) -> Tensor:
        return beside.new_empty(shape, dtype=dtype)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        classes = weight.shape[0]
        if (
            torch.is_grad_enabled()
            or type(x) is not Tensor
            or not x.is_cuda
            or x.ndim != 2
            or is_compiling()
            or classes % 8 == 0
        ):
            return F.linear(x, weight, bias)
        y = x.new_empty(x.shape[0], classes + -classes % _ALIGNED_ROW)[:, :classes]
        return torch.mm(x, weight.T, out=y) if bias is None else torch.addmm(bias, x, weight.T, out=y)

    def product(self, a: Tensor, b: Tensor, dtype: Any, transpose_a: bool = False, total: Any = None) -> Any:
        if dtype != a.dtype and not (a.is_cuda and dtype == torch.float32):
            return super().product(a, b, dtype, transpose_a, total)
        a = a.T if transpose_a else a
        widening: dict[str, Any] = {} if dtype == a.dtype else {"out_dtype": dtype}
        return torch.mm(a, b, **widening) if total is None else torch.addmm(total, a, b, **widening, out=total)

    def write_product(self, target: Tensor, start: int, a: Tensor, b: Tensor) -> None:
        if target.dtype != a.dtype and not (a.is_cuda and target.dtype == torch.float32):
            return super().write_product(target, start, a, b)
        widening: dict[str, Any] = {} if target.dtype == a.dtype else {"out_dtype": target.dtype}
        torch.mm(a.T, b, **widening, out=target[start : start + a.shape[1]])

    def column_sums(self, x: Tensor) -> Tensor:
        return x.sum(0, dtype=torch.float32)


chunking = TorchChunking(stock)

# A call with class ids goes by classes, and one without them by tokens.
_CALL = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor targets, Tensor? class_ids, "
    "bool wants_x, bool wants_weight, bool wants_bias, "
    "int ignore_index, float label_smoothing, float softcap, float z_loss, int budget, bool keeps_logits"
)
_library = torch.library.Library("lightop", "FRAGMENT")
_library.define(f"_linear_loss({_CALL}) -> Tensor[]")  # the result, and then what is held
_library.define(f"_linear_loss_backward(Tensor grad, Tensor result, {_CALL}) -> Tensor[]")  # the wanted gradients
_forward, _backward = torch.ops.lightop._linear_loss.default, torch.ops.lightop._linear_loss_backward.default


def _parsed(arguments: Sequence[Any]) -> tuple[ByTokens | ByClasses, Sequence[Any], Sequence[bool]]:
    tensors, wanted, objective, (budget, keeps) = arguments[:5], arguments[5:8], arguments[8:12], arguments[12:]
    if tensors[4] is None:
        return ByTokens(Objective(*objective), budget), tensors, wanted
    return ByClasses(Objective(*objective), budget, keeps), tensors, wanted


def _run_forward(*arguments: Any) -> list[Tensor]:
    schedule, tensors, wanted = _parsed(arguments)
    with torch.no_grad(), torch._C._DisableAutocast():
        result, held = schedule.forward(tensors, wanted)
    return [result, *held]


def _run_backward(grad: Tensor, result: Tensor, *arguments: Any) -> list[Tensor]:
    schedule, tensors, wanted = _parsed(arguments)
    with torch.no_grad(), torch._C._DisableAutocast():
        return [each for each in schedule.backward(tensors, wanted, result, [], grad) if each is not None]


def _fake_forward(*arguments: Any) -> list[Tensor]:
    schedule, tensors, wanted = _parsed(arguments)
    if isinstance(schedule, ByClasses):
        return [tensors[0].new_empty((tensors[0].shape[0], 1, 4), dtype=torch.float32)]
    shapes = [(), *(t.shape for t, is_wanted in zip(tensors, wanted, strict=False) if is_wanted)]
    return [tensors[0].new_empty(shape, dtype=torch.float32) for shape in shapes]


def _fake_backward(grad: Tensor, result: Tensor, *arguments: Any) -> list[Tensor]:
    _, tensors, wanted = _parsed(arguments)
    return [t.new_empty(t.shape) for t, is_wanted in zip(tensors, wanted, strict=False) if is_wanted]


def _record(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.settings, ctx.held = tuple(inputs[5:]), list(output[1:])
    ctx.mark_non_differentiable(*ctx.held)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:5], None if inputs[4] is None else output[0])


def _differentiate(ctx: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
    *tensors, result = ctx.saved_tensors
    grad, wanted, rest = grads[0], tuple(ctx.needs_input_grad[:3]), [None] * (2 + len(ctx.settings))
    if grad is None or not any(wanted):
        return None, None, None, *rest
    if wanted != ctx.settings[:3]:  # an exported program may be trained in another way than it was recorded
        ctx.held.clear()
    arguments = *tensors, *wanted, *ctx.settings[3:]
    schedule, is_batched = _parsed(arguments)[0], torch._C._functorch.is_legacy_batchedtensor(grad)
    with torch._C._DisableAutocast():
        if torch.is_grad_enabled() or is_batched or _are_functorch_transforms_active():
            found = _by_autograd(schedule, tensors, wanted, grad)
        elif ctx.held:
            return *schedule.backward(tensors, wanted, result, ctx.held, grad), *rest
        else:
            found = _backward(grad, grad if result is None else result, *arguments)
    return *(found.pop(0) if is_wanted else None for is_wanted in wanted), *rest


def _by_autograd(schedule: ByTokens | ByClasses, tensors: Sequence[Any], wanted: Sequence[bool], grad: Tensor) -> Any:
    """For a backward that is itself differentiated or batched. It holds all the logits."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch._C._DisableFuncTorch():
        # Views, so that one input's gradient leaves out what reaches it through another.
        tensors = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        result = schedule.composed(tensors)
    leaves = [tensor for tensor, is_wanted in zip(tensors, wanted, strict=False) if is_wanted]
    return list(torch.autograd.grad(result, leaves, grad, create_graph=create_graph))


_library.impl("_linear_loss", _run_forward, "CompositeExplicitAutograd")
_library.impl("_linear_loss_backward", _run_backward, "CompositeExplicitAutograd")
torch.library.register_fake(_forward, _fake_forward, lib=_library)
torch.library.register_fake(_backward, _fake_backward, lib=_library)
torch.library.register_autograd(_forward, _differentiate, setup_context=_record, lib=_library)
