"""Tells a whole library from a damaged one before the loader sees it, since a truncated one would crash that.

The seal is the file's SHA-256, appended to it. The loader ignores it, and it cannot be parted from the library.
"""

import hashlib
import os
from pathlib import Path

SCHEME = "sha256"
_SEAL_BYTES = hashlib.new(SCHEME).digest_size


def seal(path: Path) -> None:
    digest = hashlib.new(SCHEME, path.read_bytes()).digest()
    with path.open("ab") as file:
        file.write(digest)
        file.flush()
        os.fsync(file.fileno())


def is_intact(path: Path) -> bool:
    try:
        contents = path.read_bytes()
    except OSError:
        return False
    return hashlib.new(SCHEME, contents[:-_SEAL_BYTES]).digest() == contents[-_SEAL_BYTES:]
