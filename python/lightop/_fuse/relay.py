"""In a loop over layers, each leaves its last addition to the next, whose first norm then takes it in.

No other code may see the sum, or its gradient would lack the norm's share. So the loop must hold nothing but the call,
and a layer with a hook, or one that is checkpointed, is called as usual.
"""

import ast
import copy
from collections import Counter
from collections.abc import Callable
from types import FunctionType
from typing import Any

from . import source
from .kit import RETURNS_TERMS, Kit, stock_class
from .rules import RULE
from .source import names_in

FUSION = "residual + the next layer's norm"
_MOST_FORMS = 6  # of a class. A layer that changes is read again, but not for ever
_START, _RELAY, _ADDEND = "_start_relay", "_relay", "_addend"


def relaying(kit: Kit, parent: Any, method: Any, read: Callable[[Any, Any], Any]) -> tuple[Any, list[Any]] | None:
    """The method with its loop rewritten, and the layers that gain. `read(layer, method)` makes a `Variant`."""
    function = source.decorators_of(method)[-1]
    tree = source.tree_of(function)
    for place, loop in enumerate(tree.body):
        if (name := _carried_by(loop)) is None or name in function.__code__.co_cellvars or function.__closure__:
            continue
        assert isinstance(loop, ast.For)
        forms, own = _Forms(kit, read), function.__code__.co_varnames[0]
        members = [each.attr for each in ast.walk(loop) if isinstance(each, ast.Attribute) and _is(each.value, own)]
        lists = [
            each for member in members if isinstance(each := getattr(parent, kit.CHILDREN).get(member), kit.SEQUENCES)
        ]
        layers = [layer for each in lists for layer in list(kit.children(each))[1:] if forms.of(layer, True)]
        if layers:
            tree = copy.deepcopy(tree)
            _rewrite_loop(tree, place, name)
            return source.defined(tree, function, {_START: forms}), layers
    return None


class _Relay:
    """One run of a loop."""

    def __init__(self, kit: Kit, forms: "_Forms", x: Any) -> None:
        self._kit, self._forms, self._x, self._addends = kit, forms, x, list[Any]()

    def __call__(self, layer: Any, /, *arguments: Any, **options: Any) -> None:
        forward = self._forms.of(layer, bool(self._addends))
        if forward is None or not self._forms.wrapped_options.isdisjoint(options):
            self._x = layer(self.total(), *arguments, **options)
            return
        given = self._x, *self._addends, *arguments
        if self._kit.lowers_weights():
            self._x, *self._addends = self._kit.call_with_weights_lowered(layer, forward, given, options)
        else:
            self._x, *self._addends = forward(layer, *given, **options)

    def total(self) -> Any:
        if self._addends:
            self._x = self._x + self._addends.pop()
        return self._x


class _Forms:
    """The forwards of layers that return both terms of their last sum, and that may be given both of the one before."""

    def __init__(self, kit: Kit, read: Callable[[Any, Any], Any]) -> None:
        self._kit, self._read = kit, read
        self.wrapped_options: set[str] = set()  # a call with one needs the layer's decorators
        # By the stock class and its code. Each is a guard and the code, without an addend and with one.
        self._known: dict[Any, list[list[tuple[Any, Any]]]] = {}

    def __call__(self, x: Any) -> _Relay:
        return _Relay(self._kit, self, x)

    def of(self, layer: Any, has_addend: bool) -> Any:
        kit = self._kit
        stock: Any = stock_class(type(layer))
        if not isinstance(layer, kit.Layer) or not kit.is_plain(layer, stock) or kit.wraps_calls(layer):
            return None
        if kit.has_global_hooks():  # which an earlier layer's hook has added
            return None
        known = self._known.setdefault((stock, stock.forward, stock.__call__), [])
        for holds, forward in (each[has_addend] for each in known):
            if holds(layer):
                return forward
        if len(known) >= _MOST_FORMS:
            return None
        with kit.outside_graphs():
            known.append(self._made(layer, stock))
        return known[-1][has_addend][1]

    def _made(self, layer: Any, stock: Any) -> list[tuple[Any, Any]]:
        never: list[tuple[Any, Any]] = [(lambda layer: True, None)] * 2
        if hasattr(stock, RULE) or not isinstance(stock.forward, FunctionType):
            return never
        *wrappers, function = source.decorators_of(stock.forward)
        wrappers += [] if stock.__call__ is self._kit.Layer.__call__ else [stock.__call__]
        for options in map(self._kit.options_read_by, wrappers):
            if options is None:
                return never
            self.wrapped_options.update(options)
        try:
            first, later = (_handing_over(function, has_addend) for has_addend in (False, True))
            if later is None:
                return never
            usual, taking = self._read(layer, function), self._read(layer, later)
            # The sum may be worth more where it is, with a bias or with dropout.
            if _fusions(taking) != _fusions(usual) + Counter(["residual + norm"]):
                return [(usual.holds, None)] * 2
            variants = [each.hastened or each for each in (self._read(layer, first), taking)]
        except source.Unreadable:
            return never
        return [(each.holds, each.forward) for each in variants]


def _fusions(variant: Any) -> Counter[str]:
    names = [each.name.removesuffix(" + quantise") for each in variant.fusions if each.is_first_choice]
    return Counter(name for name in names if name != "norm")


def _is(node: ast.AST | None, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _assigned_by(statement: ast.stmt) -> str | None:
    is_plain = isinstance(statement, ast.Assign) and len(statement.targets) == 1
    return getattr(statement.targets[0], "id", None) if is_plain else None  # type: ignore[attr-defined]


def _carried_by(loop: ast.stmt) -> str | None:
    """The x of `for ...: x = layer(x, ...)`, if the loop names it nowhere else."""
    if not isinstance(loop, ast.For) or loop.orelse or len(loop.body) > 1 or not (name := _assigned_by(loop.body[0])):
        return None
    call = loop.body[0].value  # type: ignore[attr-defined]
    if not isinstance(call, ast.Call) or not call.args or not _is(call.args[0], name):
        return None
    return None if name in names_in(loop.target, loop.iter, call.func, *call.args[1:], *call.keywords) else name


def _rewrite_loop(tree: ast.FunctionDef, place: int, name: str) -> None:
    loop: Any = tree.body[place]
    call = loop.body[0].value
    loop.body = [ast.Expr(ast.Call(ast.Name(_RELAY, ast.Load()), [call.func, *call.args[1:]], call.keywords))]
    before, after = f"{_RELAY}, {name} = {_START}({name}), None", f"{name}, {_RELAY} = {_RELAY}.total(), None"
    tree.body[place : place + 1] = [*ast.parse(before).body, loop, *ast.parse(after).body]
    tree.args.kwonlyargs.append(ast.arg(_START))
    tree.args.kw_defaults.append(None)


def _handing_over(function: FunctionType, has_addend: bool) -> FunctionType | None:
    """None unless it ends by returning a sum, and returns nowhere else."""
    tree = copy.deepcopy(source.tree_of(function))
    *body, last = tree.body
    parameters, returns = tree.args.args, [each for each in ast.walk(tree) if isinstance(each, ast.Return)]
    if returns != [last] or tree.args.posonlyargs or len(parameters) < 2 or function.__closure__:
        return None
    if len(function.__defaults__ or ()) > len(parameters) - 2:
        return None
    total = returns[0].value
    if body and (name := _assigned_by(body[-1])) and _is(total, name) and name not in function.__code__.co_cellvars:
        total = body.pop().value  # type: ignore[attr-defined]
    if not isinstance(total, ast.BinOp) or not isinstance(total.op, ast.Add):
        return None
    tree.body = [*body, ast.Return(ast.Tuple([total.left, total.right], ast.Load()))]
    if has_addend:
        tree.body[:0] = ast.parse(f"{parameters[1].arg} = {parameters[1].arg} + {_ADDEND}").body
        parameters.insert(2, ast.arg(_ADDEND))
    setattr(forward := source.defined(tree, function, {}), RETURNS_TERMS, True)
    return forward
