"""A driver runs a Case on one framework, in one mode, on one device."""

import functools
import importlib
from typing import NamedTuple

ADAPTERS = ("torch", "paddle", "oneflow")
FRAMEWORKS = ("c", *ADAPTERS)


class Key(NamedTuple):
    framework: str
    mode: str  # "eager" or "graph"; for the C ABI, an instruction set or an emulated card
    device: str


class Driver:
    def __init__(self, key):
        self.framework, self.mode, self.device = key
        self.traced = self.mode == "graph"

    def __str__(self):
        return f"{self.framework}-{self.mode}-{self.device}"

    def run(self, case):
        """Returns a Result, having checked that no input or incoming gradient was written to."""
        raise NotImplementedError


def driver_class(framework):
    return importlib.import_module(f"{__name__}.{framework}_driver").DRIVER


@functools.cache
def make(key):
    return driver_class(key.framework)(key)
