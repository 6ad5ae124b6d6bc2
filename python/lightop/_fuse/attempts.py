"""Runs a site's step in an eager call, and remembers for each layer what came of it.

A kernel may keep a tensor for backward where the stock code kept a copy or nothing, and code that was not read may then
write to it. So a layer's first calls use copies, and watch the originals. If none is written the copying ends, and the
framework's own check catches a later write. Hooks on saved tensors switch that check off, so under them the copying
goes on. A checkpoint's need only the watching, since backward reads what a second call keeps.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .kit import Kit, Watch

# The bits of a layer's history.
RAN, DECLINED, TRUSTED, WRITTEN = 1, 2, 4, 8


class Attempt:
    def __init__(
        self, kit: Kit, function: Callable[..., Any], exposed: Sequence[int], has_outputs: bool, keeps_result: bool
    ) -> None:
        """`function(layer, *arguments)` gives what the step does. Other code can reach the arguments at `exposed`."""
        self._kit, self._function, self._exposed, self._has_outputs = kit, function, exposed, has_outputs
        self._keeps_result, self._is_at_risk = keeps_result, bool(exposed) or has_outputs or keeps_result
        self.history: dict[int, int] = {}  # by the layer's id
        self._watches: dict[int, list[Watch]] = {}
        self._declined_kind: list[Any] | None = None  # no copies are wasted on the next such call

    def outcomes(self, layer: Any) -> int:
        return self.history.get(id(layer), 0) & (RAN | DECLINED)

    def __call__(self, layer: Any, *arguments: Any) -> Any:
        origin = self._kit.origin(layer)
        seen = self.history.get(id(origin), 0)
        is_safe = not self._is_at_risk or (seen & TRUSTED and not self._kit.has_saving_hooks())
        if is_safe or not self._kit.may_keep(arguments):
            result = self._function(layer, *arguments)
        elif self._needs_copies(origin, arguments):
            result = self._on_copies(layer, arguments)
        else:
            result = self._watched(layer, arguments)
        if not seen & (outcome := DECLINED if result is None else RAN):
            self._note(origin, outcome)
        return result

    def _note(self, layer: Any, bit: int) -> None:
        if id(layer) not in self.history:
            weakref.finalize(layer, self._forget, id(layer)).atexit = False
        self.history[id(layer)] = self.history.get(id(layer), 0) | bit

    def _forget(self, key: int) -> None:
        self.history.pop(key, None)
        self._watches.pop(key, None)

    def _needs_copies(self, layer: Any, arguments: Sequence[Any]) -> bool:
        if self._declined_kind and self._kind(layer, arguments) == self._declined_kind:
            return False
        watches = self._watches.pop(id(layer), [])
        if any(watch.was_written() for watch in watches):
            self.history[id(layer)] = self.history[id(layer)] & ~TRUSTED | WRITTEN
        elif pending := [watch for watch in watches if watch.is_kept()]:
            self._watches[id(layer)] = pending
        elif watches and not self.history[id(layer)] & WRITTEN:
            self._note(layer, TRUSTED)
        is_trusted = self.history.get(id(layer), 0) & TRUSTED
        return not is_trusted or (self._kit.has_saving_hooks() and self._kit.checkpoint() is None)

    def _watched(self, layer: Any, arguments: Sequence[Any]) -> Any:
        kit, result = self._kit, self._function(layer, *arguments)
        if result is not None and (checkpoint := kit.checkpoint()) is not None:
            results = result[1:] if self._has_outputs else [result] * self._keeps_result
            reachable = filter(kit.may_be_written, [*(arguments[place] for place in self._exposed), *results])
            self._note(layer, RAN)
            self._watches.setdefault(id(layer), []).extend(kit.watch(tensor, checkpoint) for tensor in reachable)
        return result

    def _kind(self, layer: Any, arguments: Sequence[Any]) -> list[Any]:
        numbers = [each for each in arguments if isinstance(each, int | float)]
        tensors = [(each.shape, each.dtype) for each in arguments if self._kit.backend.is_tensor(each)]
        return [layer.training, numbers, tensors]

    def _on_copies(self, layer: Any, arguments: Sequence[Any]) -> Any:
        kit, given, watches = self._kit, list(arguments), []
        checkpoint = kit.checkpoint()  # which keeps no copy
        for place in self._exposed:
            if kit.may_be_written(original := arguments[place]):
                given[place] = original.clone()
                watches.append(kit.watch(original, checkpoint or given[place]))
        result = self._function(layer, *given)
        if result is None:
            self._declined_kind = self._kind(layer, arguments)
            return None

        def handed_on(kept: Any) -> Any:
            if not kit.may_be_written(kept):
                return kept
            watches.append(kit.watch(copy := kept.clone(), checkpoint or kept))
            return copy

        if self._has_outputs:
            result = [result[0], *map(handed_on, result[1:])]
        elif self._keeps_result:
            result = handed_on(result)
        self._note(layer, RAN if watches or self.history.get(id(layer), 0) & WRITTEN else RAN | TRUSTED)
        self._watches.setdefault(id(layer), []).extend(watches)
        return result
