"""Turns the op declarations into C++: the core's rules and the adapters' table."""

from collections.abc import Iterable
from pathlib import Path

from lightop._core.declaration import Attr
from lightop._core.expr import literal
from lightop._ops import OPS

BANNER = "// Generated from the declarations in lightop/_ops. Do not edit.\n"


def braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(str(item).lower() if isinstance(item, bool) else str(item) for item in items) + "}"


def quoted(text: str) -> str:
    return f'"{text}"'


def default_values(attr: Attr) -> tuple[str, str]:
    """As the two fields of a lightop_attr. The one that is not read is zero, and so are both if it is required."""
    return ("0", literal(float(attr.default or 0))) if attr.kind == "float" else (str(int(attr.default or 0)), "0")


def max_arguments() -> str:
    most = max(len(group) for op in OPS.values() for group in (op.inputs, op.outputs, op.attrs))
    return f"constexpr int kMaxArguments = {most};  // of each kind: inputs, outputs, attributes\n"


def write_if_changed(path: Path, text: str) -> None:
    """Leaves an unchanged file's date alone, so that nothing is compiled again for it."""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
