"""Writes a program as Python again, with each site's step before the stock code that it may decline to."""

import ast
import itertools
import re
from collections.abc import Iterable, Sequence
from types import MethodType
from typing import Any

from lightop._core.abi import dtype_name
from lightop._core.patterns import Fusion, Node
from lightop._core.quantized_rows import QuantizedRows

from .attempts import Attempt
from .generated import compiled, guard_of
from .kit import Kit
from .program import Instruction, Program, Value, indented
from .sites import Site, choose_sites, in_running_order
from .source import Unreadable, names_in
from .unread import is_harmless_function
from .vocabulary import PRODUCTS

# Each repeats the rest of its block, and may indent it. Python compiles only 100 indents.
MOST_RECHECKS = 60
Chunk = tuple[tuple[str, ...], list[str]]  # the managers that some lines run under, and those lines
_TEMPORARY = re.compile(r"\b_t\d+\b")
_PROMOTING = ("add", "sub", "mul")
_DRAWN = ("rand", "empty")  # made in the dtype of the tensor that they are for


class Writer:
    def __init__(self, kit: Kit, program: Program, layer: Any, label: str) -> None:
        self.kit, self.program, self._layer, self._label, self._rechecks = kit, program, layer, label, 0
        self.sites: list[Site] = []  # those that run if no step declines
        self.attempts: list[tuple[Site, Attempt]] = []  # of the others too

    def block(
        self, block: Sequence[Instruction], fusions: Sequence[Fusion], kept: frozenset[str] = frozenset()
    ) -> list[str]:
        """`kept` are the temporaries that outlive it. It has some only if it is a site's stock code."""
        sites = {site.absorbed[-1]: site for site in choose_sites(self.kit, block, fusions)}
        self.sites += [] if kept else sites.values()
        absorbed = {instruction for site in sites.values() for instruction in site.absorbed}
        unfused = set(block) - absorbed
        delayed = dict.fromkeys(pair for site in sites.values() for pair in site.delayed)
        # The stock code frees a tensor as soon as nothing names it.
        freed = {
            value.code for each in block if each not in absorbed for value in each.results if not value.is_constant
        }
        freed |= {value.code for site in sites.values() for value in (site.result, *site.outputs.values())}
        chunks: list[Chunk] = []  # from the last
        needed = set(kept)
        for instruction in reversed(in_running_order(block, sites.values())):
            if instruction in sites:
                lines = self._site(sites[instruction], fusions)
                if not kept and self.kit.as_one_operator:
                    lines = [self._as_call(sites[instruction], lines)]
            elif instruction.effect == "recheck":
                if not instruction.guards:
                    continue
                lines = self._recheck(instruction, _put_off(block, instruction, sites.values()))
            elif instruction in absorbed or (
                instruction.effect == "removable" and instruction.results[0].code not in needed
            ):
                continue
            else:
                lines = [_apart(self.kit, value, instruction) for value, crossed in delayed if crossed is instruction]
                for line in instruction.lines:
                    lines += [line] if isinstance(line, str) else indented(self.block(line, fusions))
                if (adders := _adders_of_bias(instruction)) and adders <= unfused:
                    lines[-1] = f"{lines[-1][:-1]}, late=False)"
            contexts = () if instruction in sites else instruction.contexts
            mentioned = set(_TEMPORARY.findall("\n".join([*contexts, *lines])))
            dead = (mentioned - needed) & freed
            freeing = [" = ".join([*sorted(dead), "None"])] if dead and not lines[-1].startswith("return ") else []
            needed |= mentioned
            if instruction.effect == "recheck" and not lines[-1].startswith("    return "):
                chunks = [((), [*lines, "else:", *indented([*freeing, *_joined(chunks)])])]
            else:
                chunks.append((contexts, [*lines, *freeing]))
        return _joined(chunks)

    def _recheck(self, recheck: Instruction, put_off: Sequence[Instruction]) -> list[str]:
        """The stock code first makes up for what was `put_off` for a later step."""
        kit, name_for, resumption = self.kit, self.program.name_for, recheck.resumption
        assert resumption is not None
        self._rechecks += 1
        if self._rechecks > MOST_RECHECKS:
            raise Unreadable(f"would be fused after more than {MOST_RECHECKS} calls of other code")
        # A guard follows a path from the layer, which must still lead to what the code found there earlier.
        text = "\n".join(recheck.guards)
        held = [each for each in resumption.constants() if each.path in text or isinstance(each.value, MethodType)]
        names = [f"_held{index}" for index in range(len(held))]
        same = [self._is_still(each, name) for each, name in zip(held, names, strict=True)]
        holds = guard_of(kit, self.program, [*same, *recheck.guards], self._label, names)
        guard = name_for(holds)
        if isinstance(self._layer, kit.Layer) and (eager := kit.hastened(self._layer, holds)) is not holds:
            guard = f"{guard} if _kit.is_traced() else {name_for(eager)}"
        made = frozenset(value.code for each in put_off for value in each.results)
        stock = [*(self.block(put_off, (), made) if made else ()), *resumption.lines()]
        return [f"if not _kit.still_holds({', '.join([guard, '_layer', *(e.code for e in held)])}):", *indented(stock)]

    def _is_still(self, constant: Value, held: str) -> str:
        path, is_tensor = constant.path, self.kit.backend.is_tensor(constant.value)
        guard = f"{path} {'is' if is_tensor else self.program.comparison_for(constant.value)} {held}"
        if isinstance(constant.value, MethodType):
            guard = f"{path}.__func__ is {held}.__func__ and {path}.__self__ is {held}.__self__"
        may_be_proxy = self.kit.has_proxies and (is_tensor or callable(constant.value))
        return f"(_kit.has_proxies() or {guard})" if may_be_proxy else guard

    def _assume(self, site: Site, guards: Iterable[str]) -> None:
        self.program.assume(guards, *dict.fromkeys(each.recheck for each in site.absorbed))

    def _site(self, site: Site, fusions: Sequence[Fusion]) -> list[str]:
        program, found, result = self.program, site.found, site.result.code
        for instruction in site.absorbed:
            program.assume(instruction.guards, instruction.recheck)
        for call in site.sealed:
            program.assume([f"_kit.is_sealed({call.callee and call.callee.path})"], call.recheck)
        self._assume(site, (g for node in found.constants if isinstance(node, Value) for g in program.guard_on(node)))
        arguments = [f"{name}={program.name_for(option)}" for name, option in dict(found.options).items()]
        tensors: dict[Node, str] = {}
        checks = []
        floats = [node for wildcard, node in found.bound if wildcard.op in ("tensor", "vector", "optional")]
        inputs = ", ".join(node.code for node in floats if isinstance(node, Value))
        for wildcard, node in sorted(found.bound, key=lambda pair: pair[0].op != "tensor"):
            if wildcard.args:
                continue
            code = node.code if isinstance(node, Value) else program.name_for(node.value)
            arguments.append(
                f"{wildcard.value}={f'_kit.for_backward({code}, {inputs})' if node in site.overwritten else code}"
            )
            if wildcard.op in ("tensor", "vector"):
                tensors[node] = code
            elif wildcard.op == "optional" and code != "None":
                checks.append(f"({code} is None or _kit.takes({code}))")
            elif wildcard.op == "number" and isinstance(node, Value) and node.path:
                checks.append(f"type({code}) in (int, float)")
        for name, node in ((part.value, node) for part, node in found.bound if part.op == "output"):
            arguments += [f"{name}_dtype={self._dtype(site, node, tensors)}", f"wants_{name}={name in site.outputs}"]
        if unused := site.perhaps_unused():
            checks.append(f"_kit.can_spare_gradients(_layer, {', '.join(each.code for each in unused)})")
        dtype = self._dtype(site, site.result, tensors)
        if readers := site.quantised_readers():
            arguments.append(f"code_dtype={program.name_for(getattr(self.kit.library, readers.code_dtype))}")
        if (guards := readers.guards if readers else site.narrowing_guards()) is not None:
            self._assume(site, guards)
            dtype = f"_kit.product_dtype({next(iter(tensors.values()))}, {dtype})"
        step = f"{program.name_for(site.fusion.step)}(_kit, _layer, {dtype}"
        large = [tensors[node] for wildcard, node in found.bound if wildcard.op == "tensor"]
        sizes = [f"_kit.may_pay(_layer, {', '.join(large)})"] if self.kit.may_pay and large else []
        condition = " and ".join([*sizes, f"_kit.takes({', '.join(tensors.values())})", *checks])
        results = [result, *(value.code for value in site.outputs.values())]
        stock = self.block(site.absorbed, [each for each in fusions if each is not site.fusion], frozenset(results))
        attempt = f"{step}, {', '.join(arguments)}) if {condition} else None"
        given = result
        if readers:
            rows = f"{program.name_for(QuantizedRows)}({result}[0], {result}[1], {dtype})"
            given = ", ".join([rows, *(f"{result}[{place}]" for place in range(2, len(results) + 1))])
        return [
            f"{result} = ({attempt}) if _kit.is_traced() else {self._eagerly(site, attempt)}",
            f"if {result} is None:",
            *indented(stock),
            *(["else:", f"    {', '.join(results)} = {given}"] if site.outputs or readers else []),
            *indented([str(line) for check in site.checks for line in check.lines]),
        ]

    def _eagerly(self, site: Site, expression: str) -> str:
        """The same through an `Attempt`, which no tracer could follow."""
        names = [name for name in self._variables(expression) if name != "_layer"]
        arguments = f"({', '.join(['_layer', *names])})"
        function = compiled(self.kit, self.program, "step", arguments, [f"return {expression}"], site.fusion.name)
        exposed = sorted({names.index(value.code) for value in site.exposed()})
        at_risk = not site.fusion.keeps_as_stock
        attempt = Attempt(
            self.kit, function, exposed * at_risk, at_risk and bool(site.outputs), site.fusion.keeps_result
        )
        self.attempts.append((site, attempt))
        return self.program.name_for(self.kit.replaying(attempt) if site.fusion.replays else attempt) + arguments

    def _variables(self, code: str) -> list[str]:
        """Those that it reads and does not set."""
        tree = ast.parse(code)
        known = {*self.program.namespace, "_kit", "type", "int", "float"}
        return sorted(names_in(tree) - names_in(tree, context=ast.Store) - known)

    def _as_call(self, site: Site, lines: list[str]) -> str:
        """For a tracer that must see a site as one operator."""
        results = ", ".join(value.code for value in (site.result, *site.outputs.values()))
        given = self._variables("\n".join(lines))
        arguments = f"({', '.join(given)})"
        function = compiled(self.kit, self.program, "site", arguments, [*lines, f"return {results}"], site.fusion.name)
        return f"{results} = {self.program.name_for(self.kit.as_one_operator(function))}{arguments}"

    def _dtype(self, site: Site, node: Node, tensors: dict[Node, str]) -> str:
        """An expression for the dtype that the stock code gives a node."""
        operators: set[str] = set()
        paths = {path: code for tensor, code in tensors.items() if (path := getattr(tensor, "path", ""))}

        def terms(node: Node) -> set[str]:
            if code := tensors.get(node) or paths.get(getattr(node, "path", "")):
                return {f"{code}.dtype"}
            if node.op == "constant" or node.op in _DRAWN:
                return set()
            if overwritten := getattr(getattr(node, "instruction", None), "overwrites", None):
                return terms(overwritten)
            if node.op == "cast":
                dtype = node.args[1]
                if dtype.op == "dtype":
                    return terms(dtype.args[0])
                if isinstance(dtype, Value):
                    self._assume(site, self.program.guard_on(dtype))
                return {self.program.name_for(getattr(self.kit.library, dtype_name(dtype.value)))}
            if node.op in PRODUCTS:
                return {
                    f"_kit.product_dtype({next(iter(tensors.values()))}, {self._dtype(site, node.args[0], tensors)})"
                }
            if node.value is not None:
                operators.add(node.value)
            return set().union(*map(terms, node.args if node.op in _PROMOTING else node.args[:1]))

        dtypes, wide = sorted(terms(node)), self.program.name_for(self.kit.FLOAT32)
        if wide in dtypes or (len(dtypes) == 1 and not operators):
            return wide if wide in dtypes else dtypes[0]
        return f"_kit.promoted({next(iter(tensors.values()))}, {tuple(sorted(operators))!r}, {', '.join(dtypes)})"


def _joined(chunks: Sequence[Chunk]) -> list[str]:
    written = []
    for contexts, run in itertools.groupby(reversed(chunks), key=lambda chunk: chunk[0]):
        lines = [line for _, chunk in run for line in chunk]
        written += [f"with {', '.join(contexts)}:", *indented(lines)] if contexts else lines
    return written or ["pass"]


def _put_off(block: Sequence[Instruction], place: Instruction, sites: Iterable[Site]) -> list[Instruction]:
    """The instructions before that place whose step runs after it."""
    before = dict.fromkeys(block[: block.index(place)])
    waiting = {each for site in sites if site.absorbed[-1] not in before for each in site.absorbed}
    return [each for each in before if each in waiting]


def _adders_of_bias(instruction: Instruction) -> set[Instruction]:
    """Of a product that hands its bias on. If no step stands for them, the bias is cheaper inside the product."""
    unpackings = [each for value in instruction.results if value.op == "product" for each in value.users()]
    return {user for each in unpackings for piece in each.results for user in piece.users()}


def _apart(kit: Kit, value: Value, call: Instruction) -> str:
    callee = call.callee or call.reads[0]
    arguments = [each.code for each in call.reads if not each.is_constant and each.instruction is not None]
    runner = "None" if is_harmless_function(kit, callee) else callee.code
    return f"{value.code} = _kit.apart({', '.join([value.code, runner, *arguments])})"
