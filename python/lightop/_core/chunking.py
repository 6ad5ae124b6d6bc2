"""What a loop over chunks of a product needs from a framework: its steps, and a gradient that is written by hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from .backend import Dtype
from .stock import Stock


class Schedule(Protocol):
    """Both methods run outside autograd, on a call's tensors, of which any may be None."""

    def forward(self, tensors: Sequence[Any], wanted: Sequence[bool]) -> tuple[Any, list[Any]]:
        """The result, and what is held for backward."""

    def backward(self, tensors: Sequence[Any], wanted: Sequence[bool], result: Any, held: list[Any], grad: Any) -> Any:
        """Each tensor's gradient. It empties `held` as it goes, and a second backward makes that again."""


class Chunking:
    """In operators that all frameworks have. Each adapter's `_backend/chunking.py` adds the rest, or does better."""

    def __init__(self, stock: Stock) -> None:
        self.stock = stock

    def can_loop(self, tensors: Sequence[Any]) -> bool:
        """False in a program or a transform that has no place for `differentiated`."""
        raise NotImplementedError

    def can_hold(self) -> bool:
        """Whether forward may hold any number of tensors, for backward to free one by one."""
        return True

    def can_wait(self, tensor: Any) -> bool:
        """Whether the host may wait for its values."""
        raise NotImplementedError

    def differentiated(self, schedule: Schedule, tensors: Sequence[Any]) -> Any:
        """The schedule's result, with its gradient."""
        raise NotImplementedError

    def rows_at(self, x: Any, rows: Any) -> Any:
        return self.stock.library.index_select(x, 0, rows)

    def empty(self, shape: Sequence[int], dtype: Dtype, beside: Any) -> Any:
        raise NotImplementedError

    def linear(self, x: Any, weight: Any, bias: Any) -> Any:
        y = self.stock.matmul(x, weight, transpose_b=True)
        return y if bias is None else y + bias

    def matmul(self, a: Any, b: Any, transpose_a: bool) -> Any:
        return self.stock.matmul(a.T if transpose_a else a, b)

    def product(self, a: Any, b: Any, dtype: Dtype, transpose_a: bool = False, total: Any = None) -> Any:
        """`a @ b` in `dtype`, plus `total`, whose memory it may take. This form rounds to a's dtype first."""
        y = self.stock.cast(self.matmul(a, b, transpose_a), dtype)
        return y if total is None else total.add_(y)

    def write_product(self, target: Any, start: int, a: Any, b: Any) -> None:
        """Puts `a.T @ b` into the rows from `start` on."""
        target[start : start + a.shape[1]] = self.product(a, b, target.dtype, transpose_a=True)

    def column_sums(self, x: Any) -> Any:
        """In float32."""
        return self.stock.widened(x).sum(0)
