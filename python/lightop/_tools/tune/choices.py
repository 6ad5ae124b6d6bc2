"""The file of tuned choices. common_kernels/runtime/tuning.h has its format."""

import fcntl
import logging
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from lightop._builder.adapter import cache_folder

VERSION = 1
MOST_BYTES = 4 << 20
_HEADER = f"lightop tuning {VERSION}"
_ADVICE = "It is left as it is. Set LIGHTOP_TUNING_FILE to another file"

logger = logging.getLogger("lightop.tune")


def default_path() -> Path:
    return Path(os.environ.get("LIGHTOP_TUNING_FILE") or cache_folder() / "tuning.txt")


def read(path: Path) -> dict[str, str]:
    """What is damaged is left out. A file of another kind or version raises, so that it is not overwritten."""
    return {key: tactic for key, tactic in map(_choice, _lines(path)) if key and tactic.isidentifier()}


def store(path: Path, choices: Mapping[str, str]) -> None:
    """Keeps every other line. Several tuners may store at once, and a reader sees the old file or the new."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f"{path.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        kept = [line for line in _lines(path) if _choice(line)[0] not in choices]
        lines = [_HEADER, *kept, *map("\t".join, choices.items())]
        contents = "".join(f"{line}\n" for line in lines).encode("utf-8", "surrogateescape")
        if len(contents) > MOST_BYTES:
            raise ValueError(f"{path} would grow past {MOST_BYTES >> 20} MB, the most that ops read. {_ADVICE}")
        draft = path.with_name(f"{path.name}.draft")
        draft.write_bytes(contents)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


def _lines(path: Path) -> list[str]:
    """Those after the header."""
    if not path.exists():
        return []
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file. {_ADVICE}")
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is over {MOST_BYTES >> 20} MB, the most that ops read. {_ADVICE}")
    header, *lines = (path.read_text("utf-8-sig", "surrogateescape").strip() or _HEADER).split("\n")
    match = re.fullmatch(r"lightop tuning (\d+)", " ".join(header.split()))
    if match and int(match[1]) > VERSION:
        raise ValueError(f"{path} is of version {match[1]}, from a newer lightop. {_ADVICE}")
    if not match or match[0] != _HEADER:
        raise ValueError(
            f"{path} is not a tuning file, which is UTF-8 text whose first line is {_HEADER!r}. {_ADVICE}, or delete it"
        )
    return lines


def _choice(line: str) -> tuple[str, str]:
    """Its key and its tactic."""
    key, _, tactic = " ".join(line.split()).rpartition(" ")
    return key, tactic
