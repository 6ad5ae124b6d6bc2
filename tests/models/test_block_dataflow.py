"""Which runs of a method count as proven."""

import ast
import importlib.util

import pytest

from lightop._fuse.blocks.dataflow import Rewriter
from lightop._fuse.blocks.methods import reachable_methods

KINDS = {"conv": "conv", "bn": "batch_norm", "relu": "relu", "ln": "layer_norm", "drop": "dropout"}


def rewritten(code):
    return "; ".join(map(ast.unparse, Rewriter(KINDS).rewrite(ast.parse(code).body))).replace("self._lightop_", "")


@pytest.mark.parametrize(
    ("code", "wanted"),
    [
        ("y = bn(x); return relu(y)", "return pair(bn, relu, x=x)"),
        ("y = f(relu(bn(x)))", "y = f(pair(bn, relu, x=x))"),
        ("y = bn(y); y += x; y = relu(y)", "y = norm_add_act(bn, relu, x=y, residual=x, in_place=True)"),
        ("y = bn(y); y = x + y; y = relu(y)", "y = norm_add_act(bn, relu, residual=x, x=y)"),
        (
            "y = conv(x); y = bn(y); y += f(x); y = relu(y)",
            "y = norm_add_act(bn, relu, x=conv(x), residual=f(x), in_place=True)",
        ),
        (
            "y = conv(x); y = bn(y); x = f(x); y += x; y = relu(y)",
            "y = conv(x); x = f(x); y = norm_add_act(bn, relu, x=y, residual=x, in_place=True)",
        ),
        ("y += x; return relu(bn(y) + x)", "y += x; return norm_add_act(bn, relu, x=y, residual=x)"),
        ("x = x + drop(f(x)); x = ln(x)", "x = add_norm(ln, drop, residual=x, x=f(x))"),
        ("x = x + drop(y); y = ln(x)", "x = add(drop, residual=x, x=y); y = ln(x)"),
    ],
)
def test_proven(code, wanted):
    assert rewritten(code) == wanted


@pytest.mark.parametrize(
    "code",
    [
        "y = bn(x); z = relu(y); return (y, z)",
        "y = bn(x); f(y); y = relu(y)",
        "y = bn(x); y = relu(y + y)",
        "y = bn(x); y = relu(y, True)",
        "y = z = bn(x); y = relu(y)",
        "self.y = bn(x); return relu(self.y)",
        "y = bn(x); y += f(x); y = relu(y)",  # f may change x
        "y = conv(x); y = bn(y); x = f(y); y += x; y = relu(y)",
        "x += drop(y); x = ln(x)",  # the caller sees x change
        "y = bn(y); x += y; x = relu(x)",
        "y = bn(y); y -= x; y = relu(y)",
    ],
)
def test_not_proven(code):
    assert rewritten(code) == code


def test_methods_that_cannot_be_compiled_alone_or_whose_file_changed_are_left(tmp_path):
    def methods(name, body, edit=lambda text: text):
        file, text = tmp_path / f"{name}.py", f"import functools\nclass Block:\n{body}\n"
        file.write_text(text)
        spec = importlib.util.spec_from_file_location(name, file)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        file.write_text(edit(text))
        return list(reachable_methods(module.Block))

    plain = " def forward(self): return self.inner()\n def inner(self): return 1\n def other(self): return 2"
    assert methods("plain", plain) == ["forward", "inner"]
    assert methods("edited", plain, lambda text: text.replace("return 1", "return 3")) == ["forward"]
    assert methods("private", " def forward(self): return self.__part") == []
    assert methods("shared", " def forward(self):\n  global y\n  y = 1") == []
    assert methods("closure", " def forward(self): return super().forward()") == []
    assert methods("decorated", " @(lambda f: f)\n def forward(self): return 1") == []
