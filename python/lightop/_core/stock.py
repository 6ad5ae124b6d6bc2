"""The vocabulary that formulas are written in: a framework's own operators, under one set of names."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from .backend import Dtype

# Operators that are one call in some frameworks. Where `offers` denies one, the formula writes it out.
FUSED = frozenset(
    {"layer_norm", "rms_norm", "group_norm", "batch_norm", "dropout"}
    | {"attention", "windows", "logcumsumexp", "rnnt_loss"}
)


def activations_of(library: Any) -> dict[str, Callable[[Any, float], Any]]:
    """Each takes `act_param` too."""
    functional = library.nn.functional
    return {
        "identity": lambda x, _: x,
        "relu": lambda x, _: functional.relu(x),
        "relu6": lambda x, _: functional.relu6(x),
        "clipped_relu": lambda x, ceiling: functional.hardtanh(x, 0.0, ceiling),
        "leaky_relu": lambda x, slope: functional.leaky_relu(x, slope),
        "softrelu": lambda x, _: functional.softplus(x),
        "abs": lambda x, _: x.abs(),
        "power": lambda x, exponent: x.pow(exponent),
        "sigmoid": lambda x, _: x.sigmoid(),
        "tanh": lambda x, _: x.tanh(),
        "silu": lambda x, _: functional.silu(x),
        "gelu": lambda x, _: functional.gelu(x),
        "gelu_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
        "hardswish": lambda x, _: functional.hardswish(x),
        "squared_relu": lambda x, _: functional.relu(x).square(),
        "quick_gelu": lambda x, _: x * (1.702 * x).sigmoid(),
        "mish": lambda x, _: functional.mish(x),
        "elu": lambda x, alpha: functional.elu(x, alpha),
        "softcap": lambda x, cap: (x / cap).tanh() * cap,
        "hardsigmoid": lambda x, slope: functional.hardtanh(
            (x if x.dtype == library.float64 else x.float()) * slope + 0.5, 0.0, 1.0
        ),
    }


class Stock:
    """In PyTorch's spelling. Each adapter's `_backend/operators.py` replaces what its framework does differently.

    What all three spell alike needs no entry: a formula takes it from `library`, `functional` or a tensor's methods.
    """

    library: Any
    functional: Any  # its `nn.functional`
    activations: dict[str, Callable[[Any, float], Any]]

    def __init__(self, omitted: frozenset[str] = frozenset()) -> None:
        self._omitted = omitted
        # Elementary operators alone, which also have float64, forward-mode and second derivatives.
        self.composed: Stock = self if omitted == FUSED else type(self)(FUSED)

    def without(self, *operators: str) -> Stock:
        return type(self)(self._omitted | set(operators))

    def offers(self, operator: str, x: Any) -> bool:
        """Whether to use one of `FUSED` on `x`."""
        return operator not in self._omitted and self.has(operator, x)

    def has(self, operator: str, x: Any) -> bool:
        raise NotImplementedError

    # Whether an error that a running kernel finds reaches the caller. OneFlow ends the process.
    survives_kernel_errors = True

    # Dtypes and new tensors

    def computes_in(self, x: Any) -> bool:
        """Whether the framework has arithmetic in that tensor's dtype on its device."""
        return True

    def weighs_infinite_rows(self, x: Any) -> bool:
        """Whether its softmax there may give equal weights, and not NaN, to a row that is all minus infinity."""
        return False

    def cast(self, x: Any, dtype: Dtype) -> Any:
        return x if x.dtype == dtype else x.to(dtype)

    def widened(self, x: Any) -> Any:
        """In float32 at least."""
        return x if x.dtype == self.library.float64 else self.cast(x, self.library.float32)

    def zeros(self, shape: Sequence[int], beside: Any) -> Any:
        """In float32."""
        return beside.new_zeros(shape, dtype=self.library.float32)

    def arange(self, count: int, beside: Any) -> Any:
        return self.library.arange(count, device=beside.device)

    # Moving elements

    def permuted(self, x: Any, order: Sequence[int]) -> Any:
        return x.permute(*order)

    def gather(self, x: Any, axis: int, index: Any) -> Any:
        return self.library.gather(x, axis, index)

    def assign(self, target: Any, value: Any) -> None:
        target.copy_(self.cast(value.detach(), target.dtype))

    def contiguous(self, x: Any) -> Any:
        return x.contiguous()

    def viewable(self, x: Any) -> Any:
        """A caller's tensor, made safe to take views of."""
        return x

    def with_viewable_gradient(self, result: Any) -> Any:
        return result

    def shaped_like(self, residual: Any, y: Any) -> Any:
        """Refuses a residual that would broadcast, where a graph's extents could not be checked beforehand."""
        return residual

    # Products and gradients

    def matmul(self, a: Any, b: Any, transpose_b: bool = False) -> Any:
        return self.library.matmul(a, b.transpose(-1, -2) if transpose_b else b)

    def linear(self, x: Any, weight: Any, bias: Any, is_in_out: bool = False) -> Any:
        """`weight` is [out, in], unless it `is_in_out`."""
        y = self.matmul(x, weight, transpose_b=not is_in_out)
        return y if bias is None else y + bias

    def can_add_products_in_place(self, x: Any, weight: Any, bias: Any, a: Any, b: Any) -> bool:
        """Whether `lora_linear` takes these."""
        return False

    def lora_linear(self, x: Any, weight: Any, bias: Any, a: Any, b: Any, *options: Any) -> Any:
        """`options` are the last arguments of the op `lora`."""
        raise NotImplementedError

    def can_merge_axes(self, tensors: Sequence[Any]) -> bool:
        """Whether they can be reshaped for a product without gathering a split tensor."""
        return True

    def convolve(self, x: Any, weight: Any, bias: Any, attrs: Any) -> Any:
        """`attrs` are `ConvAttributes`, as in the next."""
        raise NotImplementedError

    def laid_out(self, y: Any, attrs: Any) -> Any:
        """A convolution's result, with the strides that the fused op would give it."""
        return y

    def may_need_gradient(self, tensors: Sequence[Any]) -> bool:
        raise NotImplementedError

    def gradients(self, outputs: Sequence[Any], inputs: Sequence[Any], incoming: Sequence[Any]) -> Sequence[Any]:
        return self.library.autograd.grad(outputs, inputs, incoming)  # type: ignore[no-any-return]

    def with_gradient(self, function: Callable[[Any], Any], x: Any) -> tuple[Any, Any]:
        """`function(x)`, and the gradient of its sum."""
        y = function(copy := x * 1)
        return y, self.gradients([y], [copy], [self.library.ones_like(y)])[0]

    def ctc_loss(self, logits: Any, targets: Any, lengths: tuple[Any, Any], blank: int, zero_infinity: bool) -> Any:
        """Each sample's, from raw time-major logits, padded targets, and the lengths of the two."""
        loss = self.library.nn.CTCLoss(blank, reduction="none", zero_infinity=zero_infinity)
        return loss(self.functional.log_softmax(logits, -1), targets, *lengths)

    # Those of FUSED

    largest_layer_norm_eps = math.inf
    has_unbiased_running_var = True

    def layer_norm(self, x: Any, weight: Any, bias: Any, eps: float) -> Any:
        return self.functional.layer_norm(x, (x.shape[-1],), weight, bias, eps)

    def rms_norm(self, x: Any, weight: Any, eps: float) -> Any:
        return self.functional.rms_norm(x, (x.shape[-1],), weight, eps)

    def group_norm(self, x: Any, groups: int, weight: Any, bias: Any, eps: float) -> Any:
        return self.functional.group_norm(x, groups, weight, bias, eps)

    def batch_norm(self, x: Any, vectors: Sequence[Any], training: bool, momentum: float, eps: float) -> Any:
        """`vectors` are the running mean and variance, the weight and the bias."""
        return self.functional.batch_norm(x, *vectors, training, momentum, eps)

    def attention(self, q: Any, k: Any, v: Any, scale: float, bias: Any, hidden: Any, causal: bool, p: float) -> Any:
        """On [B, H, S, D]. `causal` comes only with as many queries as keys, and with no `bias` or `hidden`."""
        raise NotImplementedError

    def windows(self, x: Any, size: int) -> Any:
        """Every run of `size` neighbours along the last axis, as a new last axis."""
        return x.unfold(-1, size, 1)

    def logcumsumexp(self, x: Any) -> Any:
        return self.library.logcumsumexp(x, -1)

    def rnnt_loss(self, logits: Any, targets: Any, lengths: tuple[Any, Any], blank: int) -> Any:
        """Each sample's, from raw logits that are no longer than the longest sample, and int32 for the rest."""
        raise NotImplementedError
