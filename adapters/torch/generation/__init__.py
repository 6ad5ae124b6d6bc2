"""`generate`. transformers prepares the call and reads the prompt, and `loop.py` then takes each token from a step.

Steps run on a twin of the model (`twin.py`) and a static cache (`cache.py`), from a CUDA graph where that can stand for
them (`captured.py`), and else eagerly. `steps.py` chooses.
"""

import logging
from typing import Any

import transformers
from packaging.version import Version

LOG = logging.getLogger("lightop.generate")
_OLDEST_RELEASE = (5, 17)


def call(model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if Version(transformers.__version__).release < _OLDEST_RELEASE:
        LOG.info("model.generate runs the call: transformers is older than %d.%d", *_OLDEST_RELEASE)
        return model.generate(*arguments, **options)
    from .request import Request

    request = Request(model, arguments, options)
    if objection := request.objection():
        LOG.info("model.generate runs the call: %s", objection)
        return model.generate(*arguments, **options)
    return model.generate(*arguments, **options | request.own_options())
