"""Makes the fused subclass of a Sequential, or of a block whose code has fusable runs."""

import ast
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from lightop._fuse.swap import Swap, become

from .dataflow import Fusion, Rewriter
from .methods import compiled, reachable_methods, tree_of
from .steps import PAIRS, run_in_sequence

Kinds = frozenset[tuple[str, str]]  # of a block's callees
Plan = Kinds | tuple[int, ...]  # or where a Sequential's pairs begin


def proven_swap(steps: Any, layer: Any) -> Swap | None:
    """None if the layer has no run to fuse. `steps` is a framework's subclass of `FusedSteps`."""
    kit = steps._lightop_kit
    stock: Any = type(layer)
    plan: Plan
    if isinstance(layer, kit.Sequential) and stock.forward is kit.Sequential.forward:
        if stock.__iter__ is not kit.Sequential.__iter__:
            return None
        parts = {f"layer {index}": part for index, part in enumerate(layer)}
        pairs = list(itertools.pairwise(map(kit.family, layer)))
        plan = tuple(index for index, pair in enumerate(pairs) if pair in PAIRS)
        fusions = [Fusion(PAIRS[pairs[index]], tuple(parts)[index : index + 2]) for index in plan]
    else:
        parts = dict(_callees(layer))
        plan = frozenset((name, kind) for name, part in parts.items() if (kind := kit.family(part)))
        fusions = _rewritten(stock, plan)[1]
    if not fusions:
        return None

    def objection(_: Any) -> str | None:
        if any("__init_subclass__" in vars(base) for base in stock.__mro__[:-1]) or type(stock) is not type:
            return "its class watches for subclasses"
        return objection_to(kit, {name: parts[name] for fusion in fusions for name in fusion.parts})

    names = ", ".join(dict.fromkeys(fusion.name for fusion in fusions))
    return Swap(lambda layer: become(_fused_class(steps, stock, plan))(layer), names, objection)


def objection_to(kit: Any, parts: dict[str, Any]) -> str | None:
    """Why one of the parts cannot be bypassed."""
    for name, part in parts.items():
        if kit.kind(part) is None:
            unknown = f"is a {type(part).__name__} of a kind that lightop does not know"
            reason = unknown if kit.is_plain(part) else "has a hook or another forward"
            return f"its {name.removeprefix('self.')} {reason}"
    return None


def _callees(layer: Any) -> Iterator[tuple[str, Any]]:
    """What the layer's code calls as `self.part`, or by a global name such as `F.relu`."""
    for function in reachable_methods(type(layer)).values():
        for node in ast.walk(tree_of(function)):
            if isinstance(node, ast.Call):
                yield ast.unparse(node.func), _value_of(node.func, layer, function)


def _value_of(node: ast.expr, layer: Any, function: FunctionType) -> Any:
    match node:
        case ast.Attribute(ast.Name("self"), name):
            is_computed = isinstance(inspect.getattr_static(type(layer), name, None), property)
            return None if is_computed else getattr(layer, name, None)
        case ast.Attribute(owner, name) if isinstance(module := _value_of(owner, layer, function), ModuleType):
            return getattr(module, name, None)
        case ast.Name(name) if name not in function.__code__.co_varnames:
            return function.__globals__.get(name)
    return None


@functools.cache
def _rewritten(stock: type, kinds: Kinds) -> tuple[dict[str, FunctionType], list[Fusion]]:
    methods, fusions = {}, []
    for name, function in reachable_methods(stock).items():
        tree, rewriter = tree_of(function), Rewriter(dict(kinds))
        tree.body = rewriter.rewrite(tree.body)
        if rewriter.fusions:
            methods[name] = compiled(tree, function)
            fusions += rewriter.fusions
    return methods, fusions


@functools.cache
def _fused_class(steps: type, stock: type, plan: Plan) -> type:
    is_sequential = isinstance(plan, tuple)
    members = {"forward": run_in_sequence, "_lightop_pairs_at": plan} if is_sequential else _rewritten(stock, plan)[0]
    return type(stock.__name__, (steps, stock), {**members, "__module__": __name__})
