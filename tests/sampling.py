"""Chooses the tests that run without --full.

The C ABI takes every case. The adapters are driven by tables and have no code for one op, so each takes a share.
Every test function runs on each of its drivers, and each driver takes another share, the same in every run.
"""

import math
import zlib
from collections import defaultdict

from tests.drivers import Driver

MARKERS = (
    "unsampled: runs whole on every driver",
    "sampled(n): runs for one in n of its parameters, without --full",
    "full: runs only with --full",
)
# Of a test that the C ABI takes too, and of any in a graph, where tracing is most of the time.
ONE_IN_EAGER, ONE_IN_GRAPH = 3, 5


def driver_of(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return next((value for value in parameters if isinstance(value, Driver)), None)


def _one_in(item):
    driver = driver_of(item)
    if item.get_closest_marker("unsampled"):
        return 1
    if marker := item.get_closest_marker("sampled"):
        return marker.args[0]
    if driver is None or driver.framework == "c":
        return 1
    if driver.traced:
        return ONE_IN_GRAPH
    return ONE_IN_EAGER if {"driver", "eager"} & set(item.fixturenames) else 1


def sample(items):
    by_function = defaultdict(list)
    for item in items:
        if not item.get_closest_marker("full"):
            by_function[item.parent, item.originalname, driver_of(item)].append(item)
    for group in by_function.values():
        shuffled = sorted(group, key=lambda item: zlib.crc32(item.nodeid.encode()))
        yield from shuffled[: math.ceil(len(group) / _one_in(group[0]))]
