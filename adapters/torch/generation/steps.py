"""Stands in for the model's call on each new token, in the fastest of three ways that the model allows.

The first step runs the stock code on a twin and a static cache. Later steps come from a graph, once its replay has
agreed with an eager step, or else from that twin. If a twin's step fails, the model itself takes it and the rest.
"""

import contextlib
import warnings
from typing import Any

import torch
from torch import Tensor

from lightop._fuse.layers import is_changed

from . import LOG, cuda
from .cache import CACHE, StaticCache, Uncovered, is_the_callers
from .captured import CapturedStep, capturable_twin, prepares_as_usual
from .joined import finding_groups
from .one_row import spread_over_threads
from .twin import PythonState, fuse, twin_of
from .user_code import Attributes, variable_read_by

# Fewer steps would not repay making a twin, or capturing it.
FEWEST_STEPS = 8
# A cache that is full moves, and its graph is captured again. So it has room for this many tokens over the whole batch,
# or for a part of its length, but a generous limit on the length costs no memory.
ROOM, LEAST_ROOM, GROWTH = 2048, 128, 4
# Of the logits' norm. Routing and quantised activations magnify rounding, so this finds only gross faults.
_TOLERANCES = {torch.float32: 0.05, torch.float16: 0.5, torch.bfloat16: 0.5}


class Steps:
    def __init__(self, model: Any, has_callbacks: bool) -> None:
        """`has_callbacks` if the user's code runs between steps."""
        self._has_callbacks, self._prepares_as_usual = has_callbacks, prepares_as_usual(model)
        self._attributes: Attributes | None = None
        self._model, self._is_stock, self._is_hastened = model, False, False
        self._may_capture = cuda.has_graphs(model.device)
        self._cache: Any = None
        self._twin: Any = None
        self._capturable: Any = None
        self._groups: list[list[str]] = []
        self._graph: CapturedStep | None = None
        self._ahead: Any = None

    def __enter__(self) -> "Steps":
        return self

    def __exit__(self, *_: Any) -> None:
        self._drop_cache()
        self._twin = self._capturable = None  # a traceback would keep them

    @property
    def has_graph(self) -> bool:
        return self._graph is not None

    def run_ahead(self, inputs: dict[str, Any]) -> None:
        """Queues the step that `take` may be asked for next, if a graph can run it."""
        if self._graph is not None and self._cache.has_room_in(inputs.get(CACHE)) and self._graph.takes(inputs):
            self._ahead = self._graph(inputs)

    def take(self, inputs: dict[str, Any], most_steps: int) -> Any:
        """Returns the model's outputs. `most_steps` counts this one."""
        if self._attributes is not None and self._attributes.have_changed():
            self._leave_to_the_model("a callback has changed it")
        if self._ahead is None:
            self.run_ahead(inputs)
        if (outputs := self._ahead) is not None:
            self._ahead = None
            self._cache.count_unseen()
            if not self._prepares_as_usual or (self._has_callbacks and is_the_callers(inputs[CACHE])):
                self._cache.catch_up()
            return outputs
        if self._cache is not None:
            self._cache.catch_up()
        ids = inputs.get("input_ids")
        if self._twin is None and most_steps <= FEWEST_STEPS and not self._is_stock:
            self._leave_to_the_model("they are too few")
        if not self._is_stock and inputs.get(CACHE) is not None and ids is not None and ids.shape[1:] == (1,):
            try:
                # Joined layers read a tensor's version, and a capture leaves tensors that later ones write to.
                with torch.inference_mode(False), torch.no_grad():
                    return self._on_twin(inputs, most_steps)
            except Exception as error:  # the model's own call raises any that is the caller's
                self._leave_to_the_model(_described(error))
        elif not self._is_stock:
            LOG.info("the stock model takes a step that is not one token on a cache")
        return self._model(**inputs, return_dict=True)

    def _on_twin(self, inputs: dict[str, Any], most_steps: int) -> Any:
        if self._cache is None or not self._cache.has_room_in(inputs[CACHE]):
            self._drop_cache()
            room = max(ROOM // len(inputs["input_ids"]), LEAST_ROOM, inputs[CACHE].get_seq_length() // GROWTH)
            self._cache = StaticCache(inputs[CACHE], max(1, min(room, most_steps)))
        if self._twin is None:
            return self._first(inputs)
        if most_steps >= FEWEST_STEPS and self._may_capture and self._graph is None:
            return self._capture(inputs)
        if most_steps >= FEWEST_STEPS and not self._is_hastened:
            self._hasten()
        return self._eager(inputs)

    def _hasten(self) -> None:
        """On the CPU, fusing saves too little of a step to repay reading the code, unless that has been done."""
        spread_over_threads(self._twin)
        if self._model.device.type != "cpu" or any(map(is_changed, self._model.modules())):
            fuse(self._twin, self._model)
        self._is_hastened = True
        LOG.info("the steps run eagerly, on a static cache")

    def _first(self, inputs: dict[str, Any]) -> Any:
        self._twin = twin_of(self._model)
        self._attributes = Attributes(self._model) if self._has_callbacks else None
        if self._may_capture and (reason := variable_read_by(self._twin)):
            self._give_up_graphs(reason)
        if not self._may_capture:
            return self._eager(inputs)
        state = PythonState(self._twin)
        with finding_groups(self._twin, self._groups):
            outputs = self._eager(inputs)
        if state.has_changed():
            self._give_up_graphs("a step changes what a layer holds")
        return outputs

    def _eager(self, inputs: dict[str, Any]) -> Any:
        cache = self._cache
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(cache.show, cache.length)
            outputs = self._twin(**inputs | {CACHE: cache}, return_dict=True)
            if outputs.get(CACHE) is not cache:
                raise Uncovered("a step returns another cache than it was given")
            cache.end_eager_step()
            on_failure.pop_all()
        outputs[CACHE] = cache.stock
        return outputs

    def _capture(self, inputs: dict[str, Any]) -> Any:
        """The eager step comes last, so that the cache has its keys and values whatever the graph did."""
        try:
            if self._capturable is None:
                self._capturable = capturable_twin(self._model, self._groups, len(inputs["input_ids"]))
            self._graph = CapturedStep(self._capturable, self._cache, inputs)
            replayed = self._graph(inputs).logits
        except Exception as error:  # code that meets a sealed tensor may fail in any way
            self._give_up_graphs(_described(error))
        outputs = self._eager(inputs)
        if self._graph is not None and not _agree(replayed, outputs.logits, _TOLERANCES[self._model.dtype]):
            warnings.warn("lightop.generate runs eagerly, since its graph's logits are not the model's", stacklevel=1)
            self._give_up_graphs("the graph's logits are not the model's")
        elif self._graph is not None:
            LOG.info("a CUDA graph takes the steps, up to token %d", self._cache.end)
        return outputs

    def _leave_to_the_model(self, reason: str) -> None:
        LOG.info("the stock model takes the steps: %s", reason)
        self._is_stock, self._attributes = True, None
        self._drop_cache()

    def _give_up_graphs(self, reason: str) -> None:
        LOG.info("no CUDA graph: %s", reason)
        self._drop_graph()
        self._may_capture, self._capturable = False, None

    def _drop_graph(self) -> None:
        graph, self._graph, self._ahead = self._graph, None, None
        if graph is not None:
            graph.close()

    def _drop_cache(self) -> None:
        self._drop_graph()
        if self._cache is not None:
            self._cache.catch_up()
        self._cache = None


def _described(error: Exception) -> str:
    return str(error) if isinstance(error, Uncovered) else f"{type(error).__name__}: {error}"


def _agree(got: Tensor, want: Tensor, tolerance: float) -> bool:
    is_finite = want.isfinite()  # a model may rule tokens out
    got, want = (torch.where(is_finite, each.float(), 0.0) for each in (got, want))
    return bool((got - want).norm() <= tolerance * want.norm())
