"""Holds a rotary embedding back until the cache is written, so that one launch does both.

The model is given results that are not yet filled in. Any operator that could read them, or change what they are made
from, has them computed first. A kernel that bypassed the dispatcher would read them too early: then the first
replay disagrees with an eager step, and the graph is dropped.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightop.torch._kit import EMBEDDER

from .cache import Buffers

aten = torch.ops.aten
_VIEWS = {aten.view, aten.permute, aten.transpose, aten.unsqueeze, aten.squeeze}


class _Embedding:
    """One call of `rope` or `rmsnorm_rope`, and room for its results."""

    def __init__(self, function: Callable[..., Any], tensors: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._function, self._tensors, self._options = function, tensors, options
        self.results = tuple(x.new_empty(x.shape, dtype=options.get("out_dtype")) for x in tensors[:2])

    def fills(self, tensor: Any) -> bool:
        is_strided = isinstance(tensor, Tensor) and tensor.layout == torch.strided
        return is_strided and any(tensor.untyped_storage() is y.untyped_storage() for y in self.results)

    def must_precede(self, op: Any, arguments: Any) -> bool:
        if op.overloadpacket in _VIEWS:
            return False
        return bool(op._schema.is_mutable) or any(map(self.fills, tree_leaves(arguments)))

    def gives(self, keys: Tensor) -> bool:
        """Whether those, of one token, are its second result."""
        y = self.results[1]
        is_same = keys.data_ptr() == y.data_ptr() and keys.dtype == y.dtype and keys.is_contiguous()
        return is_same and keys.shape == (len(y), y.shape[1] * y.shape[2], 1, y.shape[3])

    def run_alone(self) -> None:
        for room, result in zip(self.results, self._function(*self._tensors, **self._options), strict=True):
            room.copy_(result)

    def run_and_append(self, values: Tensor, buffers: Buffers, slot: Tensor) -> None:
        (q, k, cos, sin, *weights), options = self._tensors, self._options
        q, k, y_q, y_k = (x if x.shape[2] == 1 else x.transpose(1, 2) for x in (q, k, *self.results))
        read, written = (q, k, values, cos, sin, *(weights or (None, None)), slot), (y_q, y_k)
        norm = (True, options["eps"], options["weight_offset"]) if weights else ()
        torch.ops.lightop.rope_append(*read, *written, buffers.keys, buffers.values, options["interleaved"], *norm)


def _is_of_one_token(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> bool:
    """One middle axis then holds the heads, and the other has the extent 1, whatever the call's layout names them."""
    if k is None or not all(x.numel() and 1 in x.shape[1:3] for x in (q, k)):
        return False
    return all(table.shape[-2:-1] in ((), (1,)) for table in (cos, sin))


class _Watch(TorchDispatchMode):
    def __init__(self, before: Callable[[Any, Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._before = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._before(func, (args, kwargs))
        return func(*args, **kwargs or {})


class LateRotation:
    """For all the runs of one step. An embedding that had to run alone is not held back again."""

    def __init__(self) -> None:
        self._count, self.alone = 0, set[int]()
        self._held: _Embedding | None = None
        # Only while an embedding is held, since it makes each operator take several times as long.
        self._watching = contextlib.ExitStack()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        self._count, self._held, token = 0, None, EMBEDDER.set(self._embed)
        try:
            with self._watching:
                yield
            self._release()
        finally:
            EMBEDDER.reset(token)

    def append(self, keys: Tensor, values: Tensor, buffers: Buffers, slot: Tensor) -> None:
        self._watching.close()
        if (held := self._held) is not None and held.gives(keys) and not held.fills(values):
            self._held = None
            held.run_and_append(values, buffers, slot)
        else:
            self._release()
            buffers.keys.index_copy_(2, slot, keys)
            buffers.values.index_copy_(2, slot, values)

    def _embed(self, function: Callable[..., Any], *tensors: Any, **options: Any) -> Any:
        self._watching.close()
        self._release()
        self._count += 1
        if self._count in self.alone or not _is_of_one_token(*tensors[:4]):
            return function(*tensors, **options)
        self._held = _Embedding(function, tensors, options)
        self._watching.enter_context(_Watch(self._before))
        return self._held.results

    def _before(self, op: Any, arguments: Any) -> None:
        if self._held is not None and self._held.must_precede(op, arguments):
            self._release()

    def _release(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            self.alone.add(self._count)
            held.run_alone()
