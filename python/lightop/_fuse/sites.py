"""Chooses where in a block a fusion can run: nothing else may see the values that it skips, or when it reads."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightop._core.patterns import Fusion, Node

from .kit import Kit
from .match import Found, Matcher
from .program import Instruction, QuantisedReaders, Value
from .unread import is_harmless_function
from .vocabulary import PRODUCTS

# These may return their input itself, so writing to their result may change what others read.
_MAY_ALIAS = frozenset({"cast", "same", "dropout", "reshape", "item", "chunk", "unsqueeze"})
_MAY_ALIAS |= {"rows", "contiguous", "expand", "bool", "moved", "only_returned"}
_MAY_ALIAS |= {"add_if_given", "masked_fill_if_given"}
_MAY_ALIAS |= {"transpose", "permute", "flatten", "unflatten", "unbind", "as_complex", "as_real"}
_UNKNOWN_MEMORY = frozenset({"unknown", "constant", "piece", "attribute", "tuple", "terms"})
_MOST_MATCHES = 256  # of one pattern at one place


@dataclass
class Site:
    fusion: Fusion
    found: Found
    result: Value
    absorbed: list[Instruction]  # in order; the step runs in place of the last
    outputs: dict[str, Value]  # those that later code reads too
    overwritten: list[Value]  # inputs that later code writes to, and that a kernel may keep for backward
    # Those of the absorbed that check an output's shape, and so run after the step too.
    checks: list[Instruction] = field(default_factory=list)
    # Inputs that the step reads later than the stock code did, with each call that comes between.
    delayed: list[tuple[Value, Instruction]] = field(default_factory=list)
    # The calls of parts that come between the stock code's read of a parameter and the step's.
    sealed: list[Instruction] = field(default_factory=list)

    def narrowing_guards(self) -> list[str] | None:
        """Those under which the step may round its result as autocast is about to. None if it may not."""
        return self.result.if_only_multiplied() if self.fusion.narrows and not self.absorbed[-1].contexts else None

    def quantised_readers(self) -> QuantisedReaders | None:
        """Those that the step quantises its result for."""
        search = self.result.if_only_quantised
        return search() if self.fusion.quantises and search else None

    def exposed(self) -> list[Value]:
        """The inputs that backward may keep, and that code which was not read may write to."""
        kept = [
            node for each, node in self.found.bound if each.op == "tensor" and each.value not in self.fusion.only_reads
        ]
        kept += [node.args[1] for node in self.found.covered if node.op == "add_if_given"]  # a tensor, or else None
        inputs = [node for node in kept if isinstance(node, Value)]
        variables = [each for each in inputs if not each.is_constant and each not in self.overwritten]
        return [each for each in variables if not _is_private_memory(each, set(self.absorbed))]

    def perhaps_unused(self) -> list[Value]:
        """The inputs that need not reach the loss, though one of the step's outputs does."""
        inputs = [node for wildcard, node in self.found.bound if wildcard.value in self.fusion.only_for_result]
        readers = [user for value in self.outputs.values() for user in value.users() if user not in self.absorbed]
        if not inputs or all(_ends_in_a_sum(user, _made_from(self.result)) for user in readers):
            return []
        return [node for node in inputs if isinstance(node, Value)]


def _ends_in_a_sum(instruction: Instruction, sums: set[Value]) -> bool:
    """Whether what it reads reaches the loss only by being added into one of these."""
    if len(instruction.results) != 1:
        return instruction.effect in ("check", "recheck")
    (value,) = instruction.results
    if value.op in ("same", "cast"):
        return all(_ends_in_a_sum(user, sums) for user in value.users())
    return _only_measures(instruction) or (value.op in ("add", "terms") and value in sums)


def _only_measures(instruction: Instruction) -> bool:
    """Whether it reads no more of a tensor than its shape or dtype. A tuple has no effect either, but hands it on."""
    return instruction.effect == "removable" and all(each.op not in ("tuple", "terms") for each in instruction.results)


def _made_from(value: Value) -> set[Value]:
    found, waiting = set[Value](), [value]
    while waiting:
        new = {result for user in waiting.pop().uses if not _only_measures(user) for result in user.results} - found
        found |= new
        waiting += new
    return found


def choose_sites(
    kit: Kit, block: Sequence[Instruction], fusions: Iterable[Fusion], minds_order: bool = True
) -> list[Site]:
    """From the last instruction to the first, the fusion that absorbs the most."""
    matcher, sites = Matcher(kit), []
    positions = {instruction: position for position, instruction in enumerate(block)}
    free = set(block)

    def sites_of(fusion: Fusion, result: Value) -> Iterator[Site]:
        """A rotary embedding has hundreds of matches, most of which cover only a part of an earlier one."""
        if fusion.quantises and not result.if_only_quantised:
            return
        covered: set[Node] = set()
        can_move = _can_advance if fusion.runs_first else functools.partial(_can_wait, kit)
        for found in itertools.islice(matcher.match(fusion.pattern, result, Found()), _MOST_MATCHES):
            if (
                not covered > set(found.covered)
                and (site := _site(kit, fusion, found, result, positions, free))
                and (not fusion.quantises or site.quantised_readers())
                and (not minds_order or can_move(site, block, positions))
            ):
                covered = set(found.covered)
                yield site

    for root in reversed(block):
        if (
            root not in free
            or len(root.results) != 1
            or root.results[0].op in ("unknown", "constant")
            or not root.results[0].users()
        ):
            continue
        matcher.earlier = [value for each in block[: positions[root]] if each in free for value in each.results]
        candidates = [site for fusion in fusions for site in sites_of(fusion, root.results[0])]
        if candidates:
            sites.append(max(candidates, key=lambda site: (len(site.absorbed), site.fusion.quantises)))
            # What is read later must come from a step that runs, so an output's site is not absorbed in turn.
            free -= set(sites[-1].absorbed)
    return sites


def _site(
    kit: Kit, fusion: Fusion, found: Found, result: Value, positions: dict[Instruction, int], free: set[Instruction]
) -> Site | None:
    covered = [node for node in found.covered if isinstance(node, Value)]
    absorbed = {value.instruction for value in covered if value.instruction is not None}
    root = result.instruction
    if root not in absorbed or not absorbed <= free:
        return None
    shared = {node: pattern.value for pattern, node in found.bound if pattern.op == "output"}
    outputs: dict[str, Value] = {}
    checks: set[Instruction] = set()
    for value in covered:
        if value is result:
            continue
        others = [user for user in value.users() if user not in absorbed]
        helpers = [_only_serves(user, absorbed) for user in others]
        absorbed.update(instruction for chain in helpers if chain for instruction in chain)
        if readers := [user for user, chain in zip(others, helpers, strict=True) if not chain]:
            place = 0 if fusion.runs_first else positions[root]
            early = [_check_of_shape(user) for user in readers if positions.get(user, len(positions)) < place]
            if value not in shared or not all(early):
                return None
            if any(user.overwrites is value for user in readers):
                return None  # backward keeps it
            checks.update(*early)
            outputs[shared[value]] = value
    if any(positions.get(check, len(positions)) > positions[root] for check in checks):
        return None
    absorbed |= checks
    inputs = [node for pattern, node in found.bound if not pattern.args]
    if not absorbed <= free or any(getattr(node, "instruction", None) in absorbed for node in inputs):
        return None
    for target in filter(None, (instruction.overwrites for instruction in absorbed)):
        if not _is_private_memory(target, absorbed):
            return None
    if not all(_has_float_dtype(node.args[1], covered, inputs) for node in found.covered if node.op == "cast"):
        return None
    facts: dict[str, Any] = {pattern.value: node for pattern, node in found.bound} | dict(found.options)
    for node, name in shared.items():
        facts[f"{name}_readers"] = [user for user in getattr(node, "users", list)() if user not in absorbed - checks]
    facts["operators"] = sum(value.op not in ("same", "cast", "reshape") for value in covered)
    facts["framework"] = kit.library.__name__
    facts["is_outside_autocast"] = any(instruction.contexts for instruction in absorbed)
    facts["is_stateful"] = any(instruction.effect == "stateful" for instruction in absorbed)
    values = [node for node in inputs if isinstance(node, Value)]
    facts["kept_anyway"] = [value for value in values if _is_kept(value, absorbed, positions)]
    if not fusion.where(facts):
        return None
    written = [value for value in values if any(u.overwrites is value and u not in absorbed for u in value.users())]
    in_order = sorted(absorbed, key=positions.__getitem__)
    return Site(fusion, found, result, in_order, outputs, written, [each for each in in_order if each in checks])


def _is_kept(value: Value, absorbed: set[Instruction], positions: dict[Instruction, int]) -> bool:
    """A layer that took it before the match has most likely kept it for backward, so it stays alive and unchanged."""
    first = min(map(positions.__getitem__, absorbed))
    earlier = [user for user in value.users() if positions.get(user, first) < first]
    return any(user.effect == "call" or any(each.op in PRODUCTS for each in user.results) for user in earlier)


def _is_private_memory(value: Any, absorbed: set[Instruction]) -> bool:
    """Whether writing to it can change nothing outside the match."""
    if not all(user in absorbed or _only_measures(user) for user in value.users()):
        return False
    if value.op in ("piece", "item") and value.args[0].op == "topk":
        return True
    if value.op in _UNKNOWN_MEMORY and not (value.op == "piece" and value.args[0].op in PRODUCTS):
        return False
    source = value.instruction.overwrites or (value.args[0] if value.op in _MAY_ALIAS else None)
    return source is None or _is_private_memory(source, absorbed)


def _only_serves(instruction: Instruction, absorbed: set[Instruction]) -> list[Instruction] | None:
    """For a read of a shape or a dtype that only absorbed code needs: it, and the instructions that pass it on."""
    if instruction.effect != "removable":
        return None
    chain = [instruction]
    for user in (user for result in instruction.results for user in result.users() if user not in absorbed):
        if (rest := _only_serves(user, absorbed)) is None:
            return None
        chain += rest
    return chain


def _check_of_shape(instruction: Instruction) -> list[Instruction]:
    """For a read of a shape that is only compared with constants, to raise: it, and all up to that check."""
    chain = [instruction]
    if [value.op for value in instruction.results] != ["shape"]:
        return []
    while chain[-1].effect != "check":
        last = chain[-1]
        if last.effect not in ("removable", "pure") or len(last.results) != 1 or len(last.results[0].uses) != 1:
            return []
        chain += last.results[0].uses
        if not all(value.is_constant or value is last.results[0] for value in chain[-1].reads):
            return []
    return chain


def _has_float_dtype(dtype: Node, covered: list[Value], inputs: list[Node]) -> bool:
    """A cast to another tensor's dtype is only rounding if that is one of the floats in the match."""
    if dtype.op != "dtype":
        return True
    tensor = dtype.args[0]
    path = getattr(tensor, "path", "")
    return any(tensor is node or (path and path == getattr(node, "path", "")) for node in (*covered, *inputs))


def _advancing(site: Site, positions: dict[Instruction, int]) -> set[Instruction]:
    """What is absorbed, and whatever makes its inputs after it has begun."""
    moved, waiting = set(site.absorbed), list(site.absorbed)
    while waiting:
        makers = {value.instruction for value in waiting.pop().reads} - moved
        waiting += (late := [each for each in makers if each and positions.get(each, -1) > positions[site.absorbed[0]]])
        moved.update(late)
    return moved


def _can_advance(site: Site, block: Sequence[Instruction], positions: dict[Instruction, int]) -> bool:
    """Whether all that is absorbed can run in the first one's place, before whatever lies between."""
    moved = _advancing(site, positions)
    if not all(value.is_constant for each in moved.difference(site.absorbed) for value in each.results):
        return False
    between = block[positions[site.absorbed[0]] : positions[site.absorbed[-1]]]
    return all(
        each.effect not in ("call", "opaque", "recheck") and not each.overwrites
        for each in between
        if each not in site.absorbed
    )


def in_running_order(block: Sequence[Instruction], sites: Iterable[Site]) -> list[Instruction]:
    """With each site that runs first drawn together where it begins."""
    positions = {instruction: position for position, instruction in enumerate(block)}
    places = dict(positions)
    for site in (each for each in sites if each.fusion.runs_first):
        places |= {each: min(places[each], positions[site.absorbed[0]]) for each in _advancing(site, positions)}
    return sorted(block, key=places.__getitem__)


def _can_wait(kit: Kit, site: Site, block: Sequence[Instruction], positions: dict[Instruction, int]) -> bool:
    """Whether all that is absorbed can run in the last one's place, past whatever lies between."""
    for instruction in site.absorbed:
        if [value.op for value in instruction.results] == ["transpose"]:
            continue  # it reads no elements
        for crossed in block[positions[instruction] + 1 : positions[site.absorbed[-1]]]:
            if crossed in site.absorbed or (
                crossed.effect in ("removable", "check", "recheck", "pure") and not crossed.overwrites
            ):
                continue
            if instruction.effect == "stateful" or crossed.effect != "call":
                return False
            if reads_state(kit, instruction) and not _leaves_state_alone(kit, crossed, site):
                return False
            for value in _tensors_read(instruction, site):
                # A call's result that no other instruction has seen may still be an argument, or a part's buffer.
                is_private = all(
                    user in site.absorbed or user.effect in ("check", "recheck") or _only_measures(user)
                    for user in value.users()
                )
                if not is_private or (maker := _maker_of_memory(value)) is None:
                    return False
                site.delayed += [(value, crossed)] * (maker.effect == "call")
    return True


def reads_state(kit: Kit, instruction: Instruction) -> bool:
    """Whether it reads a parameter, a buffer or a whole layer, which any code may write to."""
    adds_bias = any(value.op in ("add_bias", "add_channel_bias") for value in instruction.results)
    reads = instruction.reads
    is_layer = instruction.callee is None and any(isinstance(value.value, kit.Layer) for value in reads)
    return adds_bias or is_layer or any(each.op == "attribute" or kit.backend.is_tensor(each.value) for each in reads)


def _leaves_state_alone(kit: Kit, call: Instruction, site: Site) -> bool:
    callee = call.callee
    if callee is None or not isinstance(callee.value, kit.Layer):
        return is_harmless_function(kit, callee)
    site.sealed.append(call)
    return bool(callee.path) and kit.is_sealed(callee.value)


def _tensors_read(instruction: Instruction, site: Site) -> Iterator[Value]:
    for value in instruction.reads:
        if value.op == "transpose" and value.instruction in site.absorbed:
            yield from _tensors_read(value.instruction, site)
        is_own = value.instruction in site.absorbed or value.instruction is None
        if not is_own and not value.is_constant and value.op not in ("attribute", "dtype", "shape"):
            yield value


def _maker_of_memory(value: Any) -> Instruction | None:
    """The call that returned it, or the operator that made it anew. None if other code may have it too."""
    if value.op in ("piece", "reshape", "transpose"):
        source = value.args[0]
        return _maker_of_memory(source) if source.instruction is not None and len(source.users()) == 1 else None
    maker: Instruction = value.instruction
    is_new = maker.effect == "pure" and value.op not in _MAY_ALIAS | _UNKNOWN_MEMORY and not maker.overwrites
    return maker if maker.effect == "call" or is_new else None
