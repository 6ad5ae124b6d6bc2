"""Makes a fused form of one layer's forward, and the guard that says when it may stand in for the stock one."""

import contextlib
import importlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, NamedTuple

from lightop._core.patterns import FUSIONS

from . import delegates, relay, source
from .attempts import RAN, Attempt
from .emit import Writer
from .functions import NoLayer, function_in, is_worth_reading, stand_in
from .generated import compiled, guard_of, is_on_mode
from .kit import Kit
from .lift import lift, optional_branches
from .program import Call, Instruction, Program
from .resumption import note_reads
from .sites import Site, choose_sites, reads_state

importlib.import_module("lightop._ops")  # each family's patterns


@dataclass(frozen=True)
class Fused:
    """One place at which a step is tried."""

    name: str
    attempt: Attempt | None = None
    is_first_choice: bool = True  # else it is in the stock code that another step declines to
    parts: tuple[Callable[[Any], Any], ...] = ()  # each finds a part of the layer whose work the step does
    runner: Any = None  # what the attempt knows its caller by, if not the layer

    def outcomes(self, layer: Any) -> int:
        return self.attempt.outcomes(self.runner or layer) if self.attempt else 0

    def runs(self, layer: Any) -> bool:
        """Whether it has run, or will be tried."""
        return bool(self.outcomes(layer) & RAN) or (self.is_first_choice and not self.outcomes(layer))


@dataclass(frozen=True)
class Variant:
    holds: Callable[[Any], bool]
    forward: Callable[..., Any]
    fusions: tuple[Fused, ...] = ()
    depends_on_mode: bool = False
    hastened: "Variant | None" = None  # for eager calls


class _Copy(NamedTuple):
    function: Callable[..., Any]
    fusions: tuple[Fused, ...]


_copies: dict[tuple[Kit, FunctionType], _Copy | None] = {}


def recognise(kit: Kit, layer: Any, stock: Any, name: str, training: bool | None = None) -> Variant:
    """For the method of that name. With `training`, as the layer would be in that mode. Raises `source.Unreadable`."""
    method, label = getattr(stock, name), f"{stock.__name__}.{name}"
    variant = _variant(kit, layer, method, label, training)
    found = relay.relaying(kit, layer, method, lambda part, code: _variant(kit, part, code, code.__qualname__, None))
    inlined = {id(part(layer)) for each in variant.fusions for part in each.parts} if found else set()
    if found is None or not inlined.isdisjoint(map(id, found[1])):
        return variant
    # Tracers keep the plain loop.
    relayed = _variant(kit, layer, found[0], label, training)
    return replace(variant, fusions=(*relayed.fusions, Fused(relay.FUSION)), hastened=relayed.hastened or relayed)


def _variant(kit: Kit, layer: Any, method: Any, label: str, training: bool | None) -> Variant:
    """The code is read twice: with every small part inlined, to see which of them a pattern reaches into, and then with
    those alone. If nothing is found beyond what the parts fuse themselves, the variant is the stock code.
    """
    survey, sites = _survey(kit, layer, method, training)
    # A branch ends a run of instructions, so one on an optional argument is taken at the start if that joins two runs.
    branches = {
        *optional_branches(method, in_loops=True),
        *(optional_branches(method, in_loops=False) if sites else ()),
    }
    absent = [each for each in sorted(branches) if _joins_runs(kit, layer, method, training, each, sites)]
    if absent:
        survey, sites = _survey(kit, layer, method, training, absent)
    original = source.decorators_of(method)[-1]
    runs = [(_with_readers(site), bool(site.overwritten) or site.narrowing_guards() is not None) for site in sites]
    delegated = _delegates_variants(kit, layer, method, survey, training)
    calls = [call for call, _ in _calls_of_copies(kit, survey)] + _calls_of(delegated, survey)
    inlined = _calls_to_inline(kit, runs + [([call], False) for call in calls])
    # One inside a part is left to that part.
    if own := [calls for _, calls in survey.stand_ins if all(call.layer is None for call in calls)]:
        inlined = (inlined or set()) | {call.key for calls in own for call in calls}
    if inlined is not None:
        inlined |= _checking_helpers(survey, inlined) | _passed_by_state(kit, survey, sites, inlined)
        program = lift(kit, layer, method, training, inlined.__contains__, absent)
        in_copies = _call_copies(kit, program, layer) + _call_delegates(kit, program, layer, delegated, training)
        stand_ins = [Fused(stand_in.fusion) for stand_in, _ in program.stand_ins]
        for block in _blocks(program.body):
            note_reads(block)
        writer = Writer(kit, program, layer, label)
        body = writer.block(program.body, FUSIONS)
        if fusions := (*_fusions(kit, writer), *in_copies, *stand_ins):
            forward = compiled(kit, program, "forward", program.parameters, body, label)
            holds = guard_of(kit, program, program.guards, label)
            is_layer = isinstance(layer, kit.Layer)
            eager = Variant(kit.hastened(layer, holds), kit.hastened(layer, forward)) if is_layer else None
            return Variant(holds, forward, fusions, any(map(is_on_mode, program.guards)), eager)
    guards = [*survey.guards, *(guard for block in _blocks(survey.body) for each in block for guard in each.guards)]
    on_mode = list(filter(is_on_mode, guards))
    return Variant(guard_of(kit, survey, on_mode, label), original, (), bool(on_mode))


def _with_readers(site: Site) -> list[Instruction]:
    """A step that quantises belongs to the layer whose code hands its result on, for which one more stands."""
    readers = site.quantised_readers()
    return [*site.absorbed, Instruction([], "pure", [], readers.calls)] if readers else site.absorbed


def _fusions(kit: Kit, writer: Writer) -> Iterator[Fused]:
    first_choices = {id(site) for site in writer.sites}
    for site, attempt in reversed(writer.attempts):
        paths = sorted({call.path for each in site.absorbed for call in each.calls if call.layer is not None} - {""})
        parts = tuple(compiled(kit, writer.program, "part", "(self)", [f"return {path}"], "part") for path in paths)
        yield Fused(site.fusion.name, attempt, id(site) in first_choices, parts)


def _copy_of(kit: Kit, callee: Any) -> _Copy | None:
    if (function := function_in(kit, callee)) is None:
        return None
    if (kit, function) not in _copies:
        _copies[kit, function] = None  # it may call itself
        with contextlib.suppress(source.Unreadable):
            runner = NoLayer(kit, callee)
            if (
                is_worth_reading(kit, function)
                and (variant := _variant(kit, runner, function, function.__name__, None)).fusions
            ):
                fusions = tuple(replace(each, parts=(), runner=each.runner or runner) for each in variant.fusions)
                runner.copy = stand_in(kit, function, variant.holds, variant.forward)
                _copies[kit, function] = _Copy(runner.copy, fusions)
    return _copies[kit, function]


def _calls_of_copies(kit: Kit, program: Program) -> Iterator[tuple[Instruction, _Copy]]:
    for call in (each for block in _blocks(program.body) for each in block):
        if call.callee and call.callee.is_constant and (copy := _copy_of(kit, call.callee.value)):
            yield call, copy


def _call_copies(kit: Kit, program: Program, caller: Any) -> list[Fused]:
    """Has the program call each function's fused copy, and returns what those fuse."""
    fusions: list[Fused] = []
    for call, copy in _calls_of_copies(kit, program):
        callee, name_for, receiver = call.callee, program.name_for, ""
        assert callee is not None
        program.assume(program.guard_on(callee), call.recheck)
        if isinstance(callee.value, kit.Layer):
            layer, cls = name_for(callee.value), type(callee.value)
            is_same = f"{name_for(cls)}.forward is {name_for(function_in(kit, callee.value))}"
            program.assume([f"_kit.is_plain({layer}, {name_for(cls)})", is_same], call.recheck)
            receiver = f"{layer}, "
        _redirect(call, f"{name_for(copy.function)}({receiver}")
        fusions += copy.fusions
    if isinstance(caller, NoLayer) and caller.passer:
        for call in (each for block in _blocks(program.body) for each in block):
            if call.callee and not call.callee.is_constant and call.callee.code.isidentifier():
                _redirect(call, f"_layer.fused_if_alike({call.callee.code})(")
    return fusions


def _delegates_variants(
    kit: Kit, layer: Any, caller: Any, program: Program, training: bool | None
) -> dict[str, Variant]:
    """Of those that have something to fuse, by the layer's name for them."""
    variants = {}
    for name in {call.delegate for block in _blocks(program.body) for call in block if call.delegate}:
        with contextlib.suppress(source.Unreadable):
            if method := delegates.method_of(kit, vars(layer).get(name), caller):
                variants[name] = _variant(kit, layer, method, method.__qualname__, training)
    return {name: variant for name, variant in variants.items() if variant.fusions}


def _calls_of(delegated: Collection[str], program: Program) -> list[Instruction]:
    return [call for block in _blocks(program.body) for call in block if call.delegate in delegated]


def _call_delegates(
    kit: Kit, program: Program, layer: Any, delegated: dict[str, Variant], training: bool | None
) -> list[Fused]:
    """Has the program call each one's variant, whose guard joins its own. Returns what they fuse."""
    fusions: list[Fused] = []
    for call in _calls_of(delegated, program):
        variant, cls, name_for = delegated[call.delegate], type(getattr(layer, call.delegate)), program.name_for
        eager = variant.hastened or variant
        guards = [
            f"type(self.{call.delegate}) is {name_for(cls)}",
            f"{name_for(cls)}.__call__ is {name_for(cls.__call__)}",
            f"{name_for(delegates.in_either_mode(kit, variant.holds, eager.holds))}(self)",
        ]
        if variant.depends_on_mode:
            guards.append(f"self.training == {layer.training if training is None else training}")
        program.assume(guards, call.recheck)
        fused = delegates.stand_in(cls, delegates.in_either_mode(kit, variant.forward, eager.forward))
        assert call.callee is not None
        _redirect(call, f"{name_for(fused)}({call.callee.code}, ")
        fusions += variant.fusions
    return fusions


def _redirect(call: Instruction, opening: str) -> None:
    assert call.callee is not None
    call.lines = [str(call.lines[0]).replace(f"= {call.callee.code}(", f"= {opening}", 1)]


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


def _blocks(block: list[Instruction]) -> Iterator[list[Instruction]]:
    yield block
    for line in (line for instruction in block for line in instruction.lines if not isinstance(line, str)):
        yield from _blocks(line)


def _calls_to_inline(kit: Kit, runs: list[tuple[list[Instruction], bool]]) -> set[Any] | None:
    """A site inside one part is left to that part, unless the part is inlined for another site's sake.

    Only the caller can see that it overwrites an input, or only multiplies the result, so such a site is its own.
    `runs` has each site's instructions, and whether that is so.
    """

    def home(run: list[Instruction], is_callers: bool) -> Call | None:
        common = [call for call in run[0].calls if all(call in each.calls for each in run)]
        layers = [call for call in common if call.layer is not None and not kit.keeps_class(type(call.layer))]
        return layers[-1] if layers and not is_callers else None

    keys: set[Any] = set()
    waiting = [(home(run, is_callers), run) for run, is_callers in runs]
    while wanted := [run for call, run in waiting if call is None or call.key in keys]:
        waiting = [(call, run) for call, run in waiting if call is not None and call.key not in keys]
        keys |= {call.key for run in wanted for each in run for call in each.calls}
    return keys if len(waiting) < len(runs) else None


def _checking_helpers(survey: Program, inlined: set[Any]) -> set[Any]:
    """The calls of functions that only check their arguments. Left as calls, they would seem to keep them."""
    effects: dict[Call, set[str]] = {}
    for instruction in (each for block in _blocks(survey.body) for each in block if each.calls):
        for call in instruction.calls:
            effects.setdefault(call, set()).add(instruction.effect)
    checking = [call for call, found in effects.items() if "check" in found and found <= {"check", "removable", "pure"}]
    return {call.key for call in checking if call.layer is None and call.key[:-1] in inlined}


def _passed_by_state(kit: Kit, survey: Program, sites: list[Site], inlined: set[Any]) -> set[Any]:
    """The calls that a step's read of a parameter would have to wait for. Left as calls, they might write to it."""
    keys = set()
    for site in (site for site in sites if all(call.key in inlined for each in site.absorbed for call in each.calls)):
        if first := next((each for each in site.absorbed if reads_state(kit, each)), None):
            block = next(block for block in _blocks(survey.body) if first in block)
            between = block[block.index(first) : block.index(site.absorbed[-1])]
            if not site.fusion.runs_first and all(each.effect not in ("recheck", "opaque") for each in between):
                keys |= {call.key for each in between for call in each.calls}
    return keys
