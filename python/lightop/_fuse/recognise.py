"""Makes a fused form of one layer's forward, and the guard that says when it may stand in for the stock one."""

import importlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lightop._core.patterns import FUSIONS

from . import source
from .emit import Writer, compiled
from .kit import Kit
from .lift import lift, optional_branches
from .program import Call, Instruction, Program
from .sites import Site, choose_sites

importlib.import_module("lightop._ops")  # each family's patterns

_PLAIN_PART = re.compile(r"_kit\.is_plain\((\w+(?:\.\w+|\[\d+\])+),")


@dataclass(frozen=True)
class Variant:
    holds: Callable[[Any], bool]
    forward: Callable[..., Any]
    fusions: tuple[str, ...] = ()
    parts: tuple[Callable[[Any], Any], ...] = ()  # each finds a part of the layer whose work a step does
    depends_on_mode: bool = False


def recognise(kit: Kit, layer: Any, stock: Any, name: str, training: bool | None = None) -> Variant:
    """For the method of that name. With `training`, as the layer would be in that mode. Raises `source.Unreadable`.

    The forward is read twice: with every small part inlined, to see which of them a pattern reaches into, and then with
    those alone. If nothing is found beyond what the parts fuse themselves, the variant is the stock code.
    """
    method = getattr(stock, name)
    survey, sites = _survey(kit, layer, method, training)
    # A branch ends a run of instructions, so one on an optional argument is taken at the start if that joins two runs.
    absent = [
        each for each in optional_branches(method) if sites and _joins_runs(kit, layer, method, training, each, sites)
    ]
    if absent:
        survey, sites = _survey(kit, layer, method, training, absent)
    original = source.decorators_of(method)[-1]
    inlined = _calls_to_inline(kit, sites)
    # One inside a part is left to that part.
    if own := [calls for _, calls in survey.stand_ins if all(call.layer is None for call in calls)]:
        inlined = (inlined or set()) | {call.key for calls in own for call in calls}
    if inlined is not None:
        inlined |= _checking_helpers(survey, inlined)
        program = lift(kit, layer, method, training, inlined.__contains__, absent)
        writer = Writer(kit, program)
        body = writer.block(program.body, FUSIONS)
        if writer.sites or program.stand_ins:
            forward = compiled(kit, program, "forward", program.parameters, body, f"{stock.__name__}.{name}")
            names = tuple(dict.fromkeys(site.fusion.name for site in reversed(writer.sites)))
            names += tuple(dict.fromkeys(stand_in.fusion for stand_in, _ in program.stand_ins))
            calls = (call for site in writer.sites for each in site.absorbed for call in each.calls)
            paths = sorted({call.path for call in calls if call.layer is not None})
            parts = tuple(compiled(kit, program, "part", "(self)", [f"return {path}"], "part") for path in paths)
            holds = _guard(kit, program, writer.guards, stock)
            return Variant(holds, forward, names, parts, _depends_on_mode(writer.guards))
    guards = [*survey.guards, *(guard for block in _blocks(survey.body) for each in block for guard in each.guards)]
    on_mode = _depends_on_mode(guards)
    return Variant(
        _guard(kit, survey, [guard for guard in guards if _depends_on_mode([guard])], stock), original, (), (), on_mode
    )


def _survey(
    kit: Kit, layer: Any, method: Any, training: bool | None, absent: Sequence[str] = ()
) -> tuple[Program, list[Site]]:
    program = lift(kit, layer, method, training, lambda key: True, absent)
    return program, _sites(kit, program.body)


def _sites(kit: Kit, body: list[Instruction]) -> list[Site]:
    return [site for block in _blocks(body) for site in choose_sites(kit, block, FUSIONS, minds_order=False)]


def _joins_runs(kit: Kit, layer: Any, method: Any, training: bool | None, name: str, sites: list[Site]) -> bool:
    """Whether the code for calls without the argument has a longer site than the code for all calls."""
    without: Any = lift(kit, layer, method, training, lambda key: True, [name]).body[-1].lines[1]
    lengths = {len(site.absorbed) for site in sites}
    return any(len(site.absorbed) not in lengths for site in _sites(kit, without))


def _depends_on_mode(guards: Sequence[str]) -> bool:
    return any(".training" in guard for guard in guards)


def _guard(kit: Kit, program: Program, guards: Sequence[str], stock: type) -> Callable[[Any], bool]:
    guards, lookups = list(dict.fromkeys(guards)), []
    # Looking a part up is slow, so each is looked up once. Its own parts then have paths from its name.
    for index in range(len(guards)):
        if part := _PLAIN_PART.match(guards[index]):
            lookups.append(f"    _part{index} = {part[1]}")
            path = re.compile(rf"(?<![\w.'\"]){re.escape(part[1])}(?!\w)")
            guards = [path.sub(f"_part{index}", guard) for guard in guards]
    conditions = [f"        {'and ' * (index > 0)}{guard}" for index, guard in enumerate(guards)]
    body = ["try:", *lookups, "    return bool(", *(conditions or ["        True"]), "    )"]
    body += ["except (AttributeError, LookupError, TypeError):", "    return False"]  # a part has gone
    return compiled(kit, program, "holds", "(self)", body, f"guard of {stock.__name__}")


def _blocks(block: list[Instruction]) -> Iterator[list[Instruction]]:
    yield block
    for line in (line for instruction in block for line in instruction.lines if not isinstance(line, str)):
        yield from _blocks(line)


def _calls_to_inline(kit: Kit, sites: list[Site]) -> set[Any] | None:
    """A site inside one part is left to that part, unless the part is inlined for another site's sake.

    Only the caller can see that it overwrites an input, so such a site is its own.
    """

    def home(site: Site) -> Call | None:
        common = [call for call in site.absorbed[0].calls if all(call in each.calls for each in site.absorbed)]
        layers = [call for call in common if call.layer is not None and not kit.keeps_class(type(call.layer))]
        return layers[-1] if layers and not site.overwritten else None

    keys: set[Any] = set()
    waiting = [(home(site), site) for site in sites]
    while wanted := [site for call, site in waiting if call is None or call.key in keys]:
        waiting = [(call, site) for call, site in waiting if call is not None and call.key not in keys]
        keys |= {call.key for site in wanted for each in site.absorbed for call in each.calls}
    return keys if len(waiting) < len(sites) else None


def _checking_helpers(survey: Program, inlined: set[Any]) -> set[Any]:
    """The calls of functions that only check their arguments. Left as calls, they would seem to keep them."""
    effects: dict[Call, set[str]] = {}
    for instruction in (each for block in _blocks(survey.body) for each in block if each.calls):
        for call in instruction.calls:
            effects.setdefault(call, set()).add(instruction.effect)
    checking = [call for call, found in effects.items() if "check" in found and found <= {"check", "removable", "pure"}]
    return {call.key for call in checking if call.layer is None and call.key[:-1] in inlined}
