"""From a class's methods to their syntax trees, and back."""

import ast
import functools
import hashlib
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType


def reachable_methods(cls: type) -> dict[str, FunctionType]:
    """`forward` and the methods that it may call, of those that can be compiled again on their own."""
    methods: dict[str, FunctionType] = {}
    names = ["forward"]
    for name in names:
        function = inspect.getattr_static(cls, name, None)
        if isinstance(function, FunctionType) and _source(function) is not None:
            methods[name] = function
            names += [other for other in function.__code__.co_names if other not in names]
    return methods


def tree_of(function: FunctionType) -> ast.FunctionDef:
    """A new one each time."""
    (tree,) = ast.parse(_source(function) or "").body
    assert isinstance(tree, ast.FunctionDef)
    return tree


def compiled(tree: ast.FunctionDef, original: FunctionType) -> FunctionType:
    source = ast.unparse(tree) + "\n"
    # Tracebacks and Paddle's to_static read the source.
    file = f"<lightop's {original.__qualname__} {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    code = next(code for code in _inner_code(compile(source, file, "exec")) if code.co_name == tree.name)
    function = FunctionType(code, original.__globals__, tree.name, original.__defaults__)
    function.__kwdefaults__, function.__doc__ = original.__kwdefaults__, original.__doc__
    function.__annotations__ = original.__annotations__
    return function


@functools.cache
def _source(function: FunctionType) -> str | None:
    """None if it has none, sets globals, or needs its class statement: for a decorator, a closure or private names."""
    code = function.__code__
    if code.co_freevars or code.co_cellvars or code.co_varnames[:1] != ("self",):
        return None
    trees, codes = _parsed("".join(linecache.getlines(code.co_filename, function.__globals__)))
    tree = trees.get(code.co_firstlineno)
    if tree is None or code not in codes:  # the file may have changed since it was imported
        return None
    for node in ast.walk(tree):
        name = getattr(node, "attr", getattr(node, "id", ""))
        if isinstance(node, ast.Global) or (name.startswith("__") and not name.endswith("__")):
            return None
    return ast.unparse(tree)


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> tuple[dict[int, ast.FunctionDef], list[CodeType]]:
    """A file's undecorated functions by their first line, and all its code."""
    try:
        module = ast.parse(text)
        code = compile(module, "", "exec", dont_inherit=True)
    except SyntaxError:
        return {}, []
    functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and not node.decorator_list)
    return {function.lineno: function for function in functions}, list(_inner_code(code))


def _inner_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _inner_code(constant)
