"""Turns the op declarations into C++: the core's rules and the adapters' table."""

from collections.abc import Iterable
from pathlib import Path

BANNER = "// Generated from the declarations in lightop/_ops. Do not edit.\n"


def braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(str(item).lower() if isinstance(item, bool) else str(item) for item in items) + "}"


def quoted(text: str) -> str:
    return f'"{text}"'


def write_if_changed(path: Path, text: str) -> None:
    """Leaves an unchanged file's date alone, so that nothing is compiled again for it."""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
