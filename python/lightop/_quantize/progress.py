"""A line of progress on the standard error stream, for work that turns out to be slow."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

_SECONDS_ON_A_TERMINAL, _SECONDS_IN_A_LOG = 0.2, 5.0


def with_progress(layers: Sequence[Item], caller: str) -> Iterator[Item]:
    is_terminal, shown, last = sys.stderr.isatty(), "", time.monotonic()
    for done, layer in enumerate(layers):
        if time.monotonic() - last > (_SECONDS_ON_A_TERMINAL if is_terminal else _SECONDS_IN_A_LOG):
            shown, last = f"lightop.{caller}: {done} of {len(layers)} layers", time.monotonic()
            print(shown, end="\r" if is_terminal else "\n", file=sys.stderr, flush=True)
        yield layer
    if is_terminal and shown:
        print(" " * len(shown), end="\r", file=sys.stderr, flush=True)
