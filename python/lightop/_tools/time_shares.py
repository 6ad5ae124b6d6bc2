"""Each op type's share of the time of a Paddle Inference predictor on the CPU, for `lightop explain`."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightop._core.table import aligned

Shape = Sequence[int]

_RUNS = 5
_IMAGE_SIDE, _TOKENS = 320, 128


class Declared(NamedTuple):
    """An input, as the model has it."""

    shape: str  # such as "?x3x?x?"
    dtype: str

    def guessed_shape(self) -> Shape:
        """One sample, of an image or of some tokens."""
        extents = self.shape.split("x") if self.shape else []
        free = _IMAGE_SIDE if len(extents) == 4 else _TOKENS
        return [int(extent) if extent != "?" else free if axis else 1 for axis, extent in enumerate(extents)]

    def example(self, shape: Shape) -> Any:
        """One is a token of any vocabulary, and hides nothing as a mask."""
        values = np.random.default_rng(0).random(shape) if "float" in self.dtype else np.ones(shape)
        return np.asarray(values, self.dtype)


def time_shares(predictor: Any, declared: Mapping[str, Declared], shapes: Sequence[Shape]) -> str:
    """Without `shapes` it guesses the extents that the model leaves free."""
    names = predictor.get_input_names()
    if shapes and len(shapes) != len(names):
        listed = ", ".join(names)
        raise ValueError(f"--input must be given once for each of the model's inputs ({listed}), got {len(shapes)}")
    shapes = shapes or [declared[name].guessed_shape() for name in names]
    on_shapes = "on " + " and ".join("x".join(map(str, shape)) or "a scalar" for shape in shapes)
    try:
        inputs = {name: declared[name].example(shape) for name, shape in zip(names, shapes, strict=True)}
        runs = _timed_runs(predictor, inputs)
    except Exception as error:  # Paddle raises half a dozen kinds
        reason = next((line.strip() for line in str(error).splitlines() if "Error:" in line), str(error).strip())
        return f"Not timed: the model fails {on_shapes}. Give each input's shape with --input. {reason}"
    seconds = {op: min(run[op] for run in runs) for op in runs[-1]}
    by_type: dict[str, float] = defaultdict(float)
    for op, least in seconds.items():
        by_type[_type_of(op)] += least
    counts, total = Counter(map(_type_of, seconds)), sum(by_type.values())
    rows = [
        [name, str(counts[name]), f"{by_type[name] * 1e3:.2f}", f"{by_type[name] / total:.1%}"]
        for name in sorted(by_type, key=by_type.__getitem__, reverse=True)
    ]
    table = aligned([["op", "count", "ms", "share"], *rows], 1)
    return f"A run {on_shapes} takes {total * 1e3:.2f} ms on one thread:\n{table}"


def _type_of(op: str) -> str:
    """From the executor's name for one op, such as "pd_op.add:12"."""
    return op.partition(":")[0].rpartition(".")[2]


def _timed_runs(predictor: Any, inputs: Mapping[str, Any]) -> list[dict[str, float]]:
    """The executor calls a hook after each op, so an op's time is that since the last call."""
    runs: list[dict[str, float]] = []
    started = 0.0

    def note(op: str, *_: Any) -> None:
        nonlocal started
        runs[-1][op] += time.thread_time() - started
        started = time.thread_time()

    predictor.register_output_hook(note)
    for _ in range(_RUNS):
        for name, values in inputs.items():
            predictor.get_input_handle(name).copy_from_cpu(values)
        runs.append(defaultdict(float))
        started = time.thread_time()
        predictor.run()
    return runs
