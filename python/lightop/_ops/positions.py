"""Refuses a positional argument that the original Lightop's layer of the same name would read as another."""

from collections.abc import Sequence

_ORDINALS = ("first", "second", "third", "fourth", "fifth")


def ambiguous(layer: object, position: int, value: object, here: str, in_original: str) -> TypeError:
    return TypeError(
        f"lightop.{type(layer).__name__}: the {_ORDINALS[position]} argument, {value!r}, must be passed by keyword: "
        f"as {in_original}= if the call was written for the original Lightop, or else as {here}="
    )


def refuse_device_as_flag(layer: object, arguments: Sequence[object], position: int, flag: str) -> None:
    """The frameworks' norms have a flag where the original's have `device`. A bool can be no device."""
    if len(arguments) > position and not isinstance(arguments[position], bool):
        raise ambiguous(layer, position, arguments[position], flag, "device")
