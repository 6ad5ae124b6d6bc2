"""Puts lightop's kernels into a PyTorch model."""

from typing import Any, TypeVar

from lightop._fuse import models, report
from lightop._fuse.models import Exclusions
from lightop._fuse.report import Report
from lightop._fuse.rules import become

from . import _later_layers
from ._kit import KIT
from ._rules.common.channels_last import CONV_FORMS

Model = TypeVar("Model")


def optimize(model: Model, *, verbose: bool = False, exclude: Exclusions = (), keep_logits: bool = True) -> Model:
    """Fuses what the model's code computes, in place, and returns the model.

    Parameters stay the same objects and `state_dict` keys do not change. `exclude` names layers to leave, with all
    beneath them: by name, by a pattern such as "encoder.*", or by class. `verbose` prints `explain(model)`.
    With `keep_logits=False`, a language model that is training returns its loss, and None for its logits.
    """
    models.optimize(KIT, model, verbose, exclude, keep_logits)
    _later_layers.watch(model.modules())  # type: ignore[attr-defined]
    return model


def restore(model: Model) -> Model:
    """Undoes `optimize`, in place, and returns the model."""
    models.restore(KIT, model)
    _later_layers.unwatch(model.modules())  # type: ignore[attr-defined]
    return model


def explain(model: Any) -> Report:
    """Says what runs on lightop's kernels in the model as it is now, and why the rest does not."""
    return report.explain(KIT, model)


def fuse_again(layer: Any, form: str) -> None:
    if form:
        become(CONV_FORMS[form])(layer)
    else:
        models.fuse_again(KIT, layer)
        _later_layers.watch([layer])
