"""The contest of one op at one shape: lightop and each peer, checked against float64 before they are timed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightop._core.formula import Arguments, Example, Extents
from lightop._ops import FORMULAS

from .host import Host, Step
from .runner import Contest, Entrant
from .trial import DROP_PROBABILITY, Trial, largest_error

# Gives its forward pass on the function's arguments, or None where it does not offer the op.
Peer = Callable[[Trial, Arguments], Step | None]


def ours(trial: Trial, arguments: Arguments) -> Step:
    return trial.bound(getattr(trial.host.api, trial.formula.name), arguments)


def eager(trial: Trial, arguments: Arguments, written_out: Sequence[str] = ()) -> Step:
    changed = trial.example.for_peers(trial.stock, arguments)
    return trial.formula.bound_body(trial.stock.without(*written_out), arguments | changed)


def composed(trial: Trial, arguments: Arguments) -> Step | None:
    return eager(trial, arguments, trial.example.often_composed) if trial.example.often_composed else None


def shape_text(*shapes: Sequence[int]) -> str:
    return " ".join("x".join(map(str, shape)) for shape in shapes)


def objection(host: Host, example: Example, shape: Extents, dtype: str | None) -> str | None:
    """Why the example cannot be timed so, to follow its op's name."""
    if example.needs_stock_arithmetic and host.device == "cpu" and dtype not in (None, *host.cpu_dtypes):
        return f"needs {host.framework}'s own CPU operators, which do not take {dtype}"
    if example.takes(shape):
        return None
    least, most = example.ranks
    bound = f"exactly {least}" if least == most else f"at least {least}" if len(shape) < least else f"at most {most}"
    return f"needs a shape of {bound} axes, got {shape_text(shape)}"


def op_contest(
    host: Host,
    op: str,
    shape: Extents | None = None,
    dtype: str | None = None,
    peers: Sequence[str] | Mapping[str, Peer] | None = None,
    channels_last: bool = False,
    example: Example | None = None,
    label: tuple[str, str] | None = None,
    yardsticks: Mapping[str, Arguments] | None = None,
) -> Contest:
    """What is left out is the op's or the host's own. `label` is the rows' op and shape.

    `yardsticks` names the peers that compute something else, with the arguments in which that differs.
    """
    formula = FORMULAS[op]
    own, name = example or formula.timed_example, dtype or host.usual_dtype
    extents = shape or own.timed or own.checked
    if reason := objection(host, own, extents, name):
        raise ValueError(f"{op} {reason}")
    contenders = {"lightop": ours, **(peers if isinstance(peers, Mapping) else _named_peers(host, peers, name))}

    def entrants() -> list[Entrant]:
        return _entrants(Trial(host, formula, own, extents, name, channels_last), contenders, yardsticks or {})

    return Contest(*label or (op, shape_text(extents) + " NHWC" * channels_last), name, entrants)


def _named_peers(host: Host, names: Sequence[str] | None, dtype: str) -> dict[str, Peer]:
    known: dict[str, Peer] = {"eager": eager, "composed": composed, **host.own_peers()}
    names = host.default_peers() if names is None else names
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"there is no peer {unknown[0]!r} on {host.framework}")
    if names and host.device == "cpu" and dtype not in host.cpu_dtypes:
        raise ValueError(f"{host.framework}'s own CPU operators do not take {dtype}; pass --peers none")
    return {name: known[name] for name in names}


def _entrants(trial: Trial, contenders: Mapping[str, Peer], yardsticks: Mapping[str, Arguments]) -> list[Entrant]:
    entrants, floor = [], 0.0
    exact: list[Any] = []
    for name, peer in contenders.items():
        # Errors are taken with nothing dropped, since no two contenders draw the same mask.
        arguments = trial.arguments(p=0.0)
        if not (forward := peer(trial, arguments)):
            continue
        got = _joined(trial.results(forward, arguments))
        if name == "lightop":
            floor, exact = trial.floor_bytes(), _joined(trial.exact_results(p=0.0))
        wanted = _joined(trial.exact_results(**yardsticks[name])) if name in yardsticks else exact
        error = largest_error(trial.host, got, wanted)
        if "p" in arguments:
            arguments |= {"p": DROP_PROBABILITY}
            forward = peer(trial, arguments) or forward
        is_captured = name == "lightop" or not trial.example.peers_synchronize
        entrants.append(Entrant(name, trial.with_backward(forward, arguments), error, floor, is_captured))
    return entrants


def _joined(results: tuple[list[Any], list[Any]]) -> list[Any]:
    return results[0] + results[1]
