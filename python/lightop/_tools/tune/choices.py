"""The file of tuned choices. common_kernels/runtime/tuning.h has its format."""

import fcntl
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from lightop._builder.adapter import cache_folder

VERSION = 1
_HEADER_WORDS = "lightop tuning "

logger = logging.getLogger("lightop.tune")


def default_path() -> Path:
    return Path(os.environ.get("LIGHTOP_TUNING_FILE") or cache_folder() / "tuning.txt")


def read(path: Path) -> dict[str, str]:
    """What is damaged is left out. A later version's file raises, so that it is not overwritten."""
    try:
        header, *lines = path.read_bytes().decode(errors="replace").split("\n")
    except FileNotFoundError:
        return {}
    version = header.removeprefix(_HEADER_WORDS)
    if header.startswith(_HEADER_WORDS) and version.isdecimal() and int(version) > VERSION:
        raise ValueError(
            f"{path} is of version {version}, from a newer lightop. Set LIGHTOP_TUNING_FILE to another file"
        )
    if header != f"{_HEADER_WORDS}{VERSION}":
        logger.warning("%s is damaged, and will be replaced", path)
        return {}
    pairs = (line.partition("\t") for line in lines)
    return {key: tactic for key, _, tactic in pairs if tactic.isidentifier() and key.isascii() and key.isprintable()}


def store(path: Path, choices: Mapping[str, str]) -> None:
    """Adds to what is there. Several tuners may do so at once, and a reader sees the old file or the new."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f"{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        lines = [f"{key}\t{tactic}\n" for key, tactic in sorted({**read(path), **choices}.items())]
        draft = path.with_name(f"{path.name}.draft")
        draft.write_text(f"{_HEADER_WORDS}{VERSION}\n{''.join(lines)}")
        draft.replace(path)
