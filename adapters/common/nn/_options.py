"""Checks that a layer makes when it is built, so that a mistake shows where it was made."""


def probability(layer: object, name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"lightop.{type(layer).__name__}: {name} must be between 0 and 1, got {value}")
    return value
