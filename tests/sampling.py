"""Chooses the tests that run without --full.

The C ABI takes every case, on the CPU and on a GPU. The adapters are driven by tables and have no code for one op, so
each takes a share. So does each emulated card of the generic checks, since a family's ops have the same kernels.
Every test function runs on each of its drivers, and each driver takes another share, the same in every run.
"""

import hashlib
import math
from collections import Counter, defaultdict

from tests.drivers import Driver

MARKERS = (
    "unsampled: runs whole on every driver",
    "sampled(n): runs for one in n of its parameters, without --full",
    "full: runs only with --full",
)
ONE_IN_EAGER, ONE_IN_GRAPH, ONE_IN_EMULATED = 3, 5, 3


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def driver_of(item):
    return next((value for value in _parameters(item).values() if isinstance(value, Driver)), None)


def _one_in(item):
    driver = driver_of(item)
    if item.get_closest_marker("unsampled"):
        return 1
    if marker := item.get_closest_marker("sampled"):
        return marker.args[0]
    if driver is None:
        return 1
    if driver.framework == "c":
        return ONE_IN_EMULATED if driver.device == "emulated" and "spec" in _parameters(item) else 1
    if driver.traced:
        return ONE_IN_GRAPH
    runs_on_the_c_abi_too = {"driver", "eager"} & _parameters(item).keys()
    return ONE_IN_EAGER if runs_on_the_c_abi_too else 1


def _shuffled(items):
    """No op comes a second time before each has come once."""
    counts, turns = Counter(), {}
    for item in sorted(items, key=lambda item: hashlib.sha256(item.nodeid.encode()).digest()):
        spec = str(_parameters(item).get("spec"))
        turns[item] = counts[spec]
        counts[spec] += 1
    return sorted(turns, key=turns.get)


def sample(items):
    by_function = defaultdict(list)
    for item in items:
        if not item.get_closest_marker("full"):
            by_function[item.parent, item.originalname, driver_of(item)].append(item)
    for group in by_function.values():
        yield from _shuffled(group)[: math.ceil(len(group) / _one_in(group[0]))]
