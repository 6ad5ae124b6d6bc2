"""The ways to quantise a layer, by name."""

from typing import NamedTuple

from lightop._core.arguments import choose


class Scheme(NamedTuple):
    bits: int
    activation_bits: int
    fp8: bool = False


SCHEMES = {"w8a8": Scheme(8, 8), "w4a16": Scheme(4, 16), "w4a8": Scheme(4, 8), "fp8": Scheme(8, 8, fp8=True)}


def scheme_named(caller: str, name: object) -> Scheme:
    return choose(caller, "scheme", name, SCHEMES)
