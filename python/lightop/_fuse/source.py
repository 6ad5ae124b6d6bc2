"""From a function to its syntax tree, and what can be known of a function or a class without running it."""

import ast
import copy
import dis
import functools
import hashlib
import inspect
import linecache
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name
from types import CellType, CodeType, FunctionType
from typing import Any

RESULT = "_result"
# Reading a larger file would take longer than all the rest of `optimize`.
MOST_SOURCE_BYTES = 4 << 20
# Of one function's syntax tree. Matching takes time quadratic in its size, and Python compiles only 100 indents.
MOST_NODES, MOST_DEPTH = 10_000, 64
_READS_ITS_FRAME = frozenset({"locals", "vars", "globals", "eval", "exec", "dir", "breakpoint"})
_NEVER = (ast.Global, ast.Nonlocal, ast.Yield, ast.YieldFrom, ast.Await)
# These bind names in ways that renaming would miss.
_NOT_INLINED = (ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Match)


class Unreadable(Exception):
    """Says why, to complete "its forward ..."."""


def tree_of(function: FunctionType) -> ast.FunctionDef:
    found = _tree_or_reason(function.__code__, _text_of(function), _package_of(function))
    if isinstance(found, str):
        raise Unreadable(found)
    return found


def inlined_body(function: FunctionType) -> list[ast.stmt] | None:
    """With each `return` as an assignment to RESULT that nothing follows. None if there is no such form."""
    return _inlined_body(function.__code__, _text_of(function), _package_of(function))


@functools.lru_cache(maxsize=4096)
def nested_function(outer: FunctionType, definition: ast.FunctionDef) -> FunctionType | None:
    """One that stands for all that the statement makes. None unless those share nothing, and are only called."""
    nodes, name = list(ast.walk(tree_of(outer))), definition.name
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    if any(isinstance(node, ast.Name) and node.id == name and node not in called for node in nodes):
        return None
    if definition.decorator_list or definition.args.defaults or any(definition.args.kw_defaults):
        return None
    for code in _inner_code(outer.__code__):
        if (code.co_name, code.co_firstlineno) == (name, definition.lineno) and not code.co_freevars:
            return FunctionType(code, outer.__globals__)
    return None


@functools.lru_cache(maxsize=4096)
def signature_of(function: FunctionType) -> inspect.Signature:
    """That of its code, whatever a decorator has made it claim."""
    bare = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    return inspect.signature(bare)


def defined(tree: ast.FunctionDef, like: FunctionType, defaults: dict[str, Any]) -> FunctionType:
    """With that function's globals and defaults, and with a source that can be read."""
    tree.name, tree.decorator_list, tree.returns, tree.args.defaults = "forward", [], None, []
    tree.args.kw_defaults = [None] * len(tree.args.kwonlyargs)
    for parameter in (each for each in ast.walk(tree.args) if isinstance(each, ast.arg)):
        parameter.annotation = None
    text = ast.unparse(ast.fix_missing_locations(tree)) + "\n"
    code = executed(text, like.__qualname__, tree.name, {}).__code__
    function = FunctionType(code, like.__globals__, like.__name__, like.__defaults__)
    function.__qualname__, function.__kwdefaults__ = like.__qualname__, (like.__kwdefaults__ or {}) | defaults
    return function


def executed(text: str, label: str, name: str, namespace: dict[str, Any]) -> FunctionType:
    """The function of that name which the text defines. Tracebacks and Paddle's to_static can read its source."""
    file = f"<lightop's {label} {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec", dont_inherit=True), namespace)
    function: FunctionType = namespace[name]
    return function


def _package_of(function: FunctionType) -> str:
    return function.__globals__.get("__package__") or ""


def _text_of(function: FunctionType) -> str:
    return "".join(linecache.getlines(function.__code__.co_filename, function.__globals__))


@functools.lru_cache(maxsize=4096)
def _tree_or_reason(code: CodeType, text: str, package: str) -> ast.FunctionDef | str:
    if len(text) > MOST_SOURCE_BYTES:
        return f"is in a file of more than {MOST_SOURCE_BYTES >> 20} MB"
    try:
        tree = (_lambdas_in if code.co_name == "<lambda>" else _functions_in)(text).get(code.co_firstlineno)
        if tree is None:
            return "has no source"
        if excess := _excess_of(tree):
            return excess
        compiled = (each for apart in (False, True) for each in _compiled(text, apart, code.co_firstlineno))
        if _behaviour(code) not in map(_behaviour, compiled):
            return "differs from its source file"
    except RecursionError:
        return "is in a file that is nested too deeply"
    tree = copy.deepcopy(tree)
    own = {*code.co_varnames, *code.co_cellvars}
    for node in (node for statement in tree.body for node in ast.walk(statement)):
        name = getattr(node, "attr", getattr(node, "id", ""))
        if isinstance(node, ast.ImportFrom) and 0 < node.level <= package.count(".") + bool(package):
            node.module, node.level = resolve_name("." * node.level + (node.module or ""), package), 0
        if isinstance(node, _NEVER) or (isinstance(node, ast.Import | ast.ImportFrom) and not _can_move(node)):
            return f"has a statement that is not followed: {ast.unparse(node)[:40]}"
        if (name.startswith("__") and not name.endswith("__")) or (
            isinstance(node, ast.Name) and name in _READS_ITS_FRAME
        ):
            return f"uses {name}"
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super" and not node.args:
            node.args = [ast.Name("__class__", ast.Load()), ast.Name(code.co_varnames[0], ast.Load())]
    outer = {
        each.argval
        for inner in (code, *_inner_code(code))
        for each in dis.get_instructions(inner)
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }
    if hidden := (bound_names(tree) - own) & (outer | set(code.co_freevars)):
        return f"gives {min(hidden)} two meanings"
    return tree


def _excess_of(tree: ast.AST) -> str | None:
    level, nodes = [tree], 0
    for _ in range(MOST_DEPTH):
        nodes += len(level)
        if nodes > MOST_NODES:
            return f"has more than {MOST_NODES:,} syntax nodes"
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    return f"is nested more than {MOST_DEPTH} deep" if level else None


def _can_move(statement: ast.Import | ast.ImportFrom) -> bool:
    """Whether an import means the same in another module under another name."""
    return not getattr(statement, "level", 0) and all(map(str.isidentifier, defined_names(statement.names)))


def _behaviour(code: CodeType) -> tuple[Any, ...]:
    constants = [_behaviour(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, constants


def _compile_quietly(source: str | ast.Module, flags: int) -> Any:
    """Python has warned of the file's faults once already, and a warning may be set to raise."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return compile(source, "", "exec", flags, dont_inherit=True)


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> ast.Module:
    try:
        tree: ast.Module = _compile_quietly(text, ast.PyCF_ONLY_AST)
    except SyntaxError:
        return ast.Module([], [])
    return tree


@functools.lru_cache(maxsize=64)
def _functions_in(text: str) -> dict[int, ast.FunctionDef]:
    """By their first line."""
    return {
        min([tree.lineno, *(each.lineno for each in tree.decorator_list)]): tree for tree in _functions(_parsed(text))
    }


@functools.lru_cache(maxsize=64)
def _lambdas_in(text: str) -> dict[int, ast.FunctionDef]:
    """Each that is the only one on its line, as a function."""
    lambdas = [node for node in ast.walk(_parsed(text)) if isinstance(node, ast.Lambda)]
    lines, functions = Counter(node.lineno for node in lambdas), {}
    for node in (node for node in lambdas if lines[node.lineno] == 1):
        function: Any = ast.parse("def function(): pass").body[0]
        function.args, function.body = node.args, [ast.copy_location(ast.Return(node.body), node)]
        functions[node.lineno] = function
    return functions


def _compiled(text: str, apart: bool, line: int) -> list[CodeType]:
    return [code for code in _all_code(text, apart) if code.co_firstlineno == line]


@functools.lru_cache(maxsize=64)
def _all_code(text: str, apart: bool) -> list[CodeType]:
    """A notebook compiles each statement apart, which gives other bytecode."""
    modules = [ast.Module([statement], []) for statement in _parsed(text).body] if apart else [_parsed(text)]
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    return [code for module in modules for code in _inner_code(_compile_quietly(module, flags))]


def _functions(node: ast.AST) -> Iterator[ast.FunctionDef]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield child
        if not isinstance(child, ast.expr):
            yield from _functions(child)


def _inner_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _inner_code(constant)


@functools.lru_cache(maxsize=4096)
def bound_names(tree: ast.FunctionDef) -> frozenset[str]:
    """Its variables, and those of the scopes inside it."""
    nodes = [node for part in (tree.args, *tree.body) for node in ast.walk(part)]
    names = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    names |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return frozenset(names | defined_names(nodes))


def defined_names(nodes: Iterable[ast.AST]) -> set[str]:
    """Those that definitions, imports and handlers bind."""
    names = (getattr(node, "asname", None) or getattr(node, "name", None) for node in nodes)
    return {name for name in names if isinstance(name, str)}


def methods_called_by(method: FunctionType) -> frozenset[str]:
    """Those of its own object that it calls by name, with no arguments unpacked."""
    own = method.__code__.co_varnames[0]
    return frozenset(
        call.func.attr
        for call in ast.walk(tree_of(method))
        if isinstance(call, ast.Call)
        and isinstance(call.func, ast.Attribute)
        and getattr(call.func.value, "id", None) == own
        and not any(isinstance(argument, ast.Starred) for argument in call.args)
        and all(keyword.arg for keyword in call.keywords)
    )


def names_in(*nodes: ast.AST, context: Any = ast.expr_context) -> set[str]:
    return {n.id for node in nodes for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


@functools.lru_cache(maxsize=4096)
def _inlined_body(code: CodeType, text: str, package: str) -> list[ast.stmt] | None:
    tree = _tree_or_reason(code, text, package)
    if isinstance(tree, str) or any(isinstance(node, _NOT_INLINED) for part in tree.body for node in ast.walk(part)):
        return None
    # Meeting a `try` in an inlined body means reading its caller again, once for each call.
    if any(isinstance(statement, ast.Try) for statement in tree.body):
        return None
    returns = sum(isinstance(node, ast.Return) for node in ast.walk(tree))
    try:
        return _with_one_exit(tree.body) if returns <= 8 else None  # each may double what follows it
    except Unreadable:
        return None


def _with_one_exit(body: list[ast.stmt]) -> list[ast.stmt]:
    for index, statement in enumerate(body):
        if not any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            continue
        if isinstance(statement, ast.Return):
            last: ast.stmt = ast.Assign([ast.Name(RESULT, ast.Store())], statement.value or ast.Constant(None))
        elif isinstance(statement, ast.If):
            rest = body[index + 1 :]
            last = ast.If(
                statement.test, _with_one_exit(statement.body + rest), _with_one_exit(statement.orelse + rest)
            )
        elif isinstance(statement, ast.Try):
            # Lifting gives up there, unless it is in a branch that is not taken.
            once = ast.While(ast.Constant(True), [*copy.deepcopy(body[index:]), ast.Break()], [])
            last = _ReturnsAsBreaks().generic_visit(once)  # type: ignore[assignment]
        else:
            raise Unreadable
        return [*body[:index], ast.copy_location(last, statement)]
    return body


class _ReturnsAsBreaks(ast.NodeTransformer):
    def visit_Return(self, node: ast.Return) -> list[ast.stmt]:
        return [*_with_one_exit([node]), ast.Break()]

    def visit_For(self, node: ast.stmt) -> ast.stmt:
        return _with_one_exit([node])[0]  # which refuses a loop that returns

    visit_While = visit_For


@functools.lru_cache(maxsize=8192)
def stored_attributes(code: CodeType) -> frozenset[str]:
    """The names of the attributes that the code may set, of any object."""
    codes = (code, *_inner_code(code))
    names = {
        i.argval for each in codes for i in dis.get_instructions(each) if i.opname in ("STORE_ATTR", "DELETE_ATTR")
    }
    if any(name.startswith(("register_", "add_", "setattr", "__setattr__")) for name in code.co_names):
        names |= {constant for constant in code.co_consts if isinstance(constant, str)}
    return frozenset(names)


@functools.lru_cache(maxsize=4096)
def changing_attributes(cls: type) -> frozenset[str]:
    """Those that one of the class's own methods sets after construction, perhaps in the middle of a call."""
    # transformers calls the last when it ties or resizes a model's head.
    building = "__init__", "__setstate__", "__post_init__", "set_output_embeddings"
    members = [member for name, member in vars(cls).items() if name not in building]
    methods = [
        getattr(each, "fget", each.func if type(each) is functools.cached_property else each) for each in members
    ]
    codes = [decorators_of(method)[-1].__code__ for method in methods if isinstance(method, FunctionType)]
    return frozenset().union(*map(stored_attributes, codes))


def decorators_of(function: FunctionType) -> list[FunctionType]:
    """The function, and then each that the one before wraps and holds in its closure."""
    inner = getattr(function, "__wrapped__", None)
    is_held = isinstance(inner, FunctionType) and any(contents_of(cell) is inner for cell in function.__closure__ or ())
    return [function, *decorators_of(inner)] if is_held else [function]  # type: ignore[arg-type]


def decorated_like(function: FunctionType, core: FunctionType, stand_in: Any) -> FunctionType:
    """Copies of the function's decorators, round another core. Where they name the function, they get its stand-in.

    transformers' checkpoints a layer only if it finds itself to be the class's forward.
    """
    wrappers = decorators_of(function)
    for wrapper, inner in zip(wrappers[-2::-1], wrappers[:0:-1], strict=True):
        swaps = {id(inner): CellType(core), id(function): CellType(stand_in)}
        cells = tuple(swaps.get(id(contents_of(cell)), cell) for cell in wrapper.__closure__ or ())
        core = FunctionType(wrapper.__code__, wrapper.__globals__, wrapper.__name__, wrapper.__defaults__, cells)
        core.__kwdefaults__ = wrapper.__kwdefaults__
        functools.update_wrapper(core, wrapper)
    return core


def contents_of(cell: CellType) -> Any:
    return None if cell == CellType() else cell.cell_contents
