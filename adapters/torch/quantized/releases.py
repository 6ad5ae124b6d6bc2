"""Which releases of transformers open and save quantised checkpoints. Earlier ones would write unreadable experts."""

from typing import Any, NoReturn

import transformers
from packaging.version import Version

_OLDEST = "5.10"


def has_checkpoints() -> bool:
    return Version(transformers.__version__).release >= Version(_OLDEST).release


def refuse(*arguments: Any, **options: Any) -> NoReturn:
    found = transformers.__version__
    raise RuntimeError(f"lightop: quantised checkpoints need transformers {_OLDEST} or newer, but this is {found}")
