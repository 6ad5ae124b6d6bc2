"""A second form of a fused layer's code and guard, for eager calls. It asks C++, which no tracer can follow."""

import ast
import functools
import linecache
from types import FunctionType
from typing import Any

from torch import nn

from lightop._fuse.kit import EXCLUDED, STOCK_CLASS

from ._backend import native

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
is_plain = functools.partial(native.is_plain, STOCK_CLASS, ("forward", EXCLUDED), HOOKS)
_member = functools.partial(native.member, nn.Module.__getattr__)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, members: set[str]) -> None:
        self._members = members

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return self.visit(node.orelse) if ast.unparse(node.test) == "_kit.is_traced()" else self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.generic_visit(node)
        if getattr(node.value, "id", None) == "_kit":
            return ast.copy_location(ast.Name("_is_plain", ast.Load()), node) if node.attr == "is_plain" else node
        if node.attr not in self._members or not isinstance(node.ctx, ast.Load):
            return node
        return ast.copy_location(
            ast.Call(ast.Name("_member", ast.Load()), [node.value, ast.Constant(node.attr)], []), node
        )


def hastened(layer: nn.Module, function: FunctionType) -> Any:
    """For a function that the recogniser wrote for layers like this one."""
    members = {name for part in layer.modules() for name in (*part._modules, *part._parameters, *part._buffers)}
    file = function.__code__.co_filename
    tree = ast.fix_missing_locations(_Rewriter(members).visit(ast.parse("".join(linecache.getlines(file)))))
    namespace = {**function.__globals__, "_is_plain": is_plain, "_member": _member}
    exec(compile(tree, file, "exec", dont_inherit=True), namespace)
    return namespace[function.__name__]
