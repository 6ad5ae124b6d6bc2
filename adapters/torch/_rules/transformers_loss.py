"""transformers' `self.loss_function` for language models, which takes the loss of a float32 copy of the logits.

A model chooses that function on each call, and hands it all its own keyword arguments, so its code cannot be read in
place. The call has a meaning instead, and the steps stand in for the two functions that a probe has compared them with.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.loss import loss_utils

from lightop._core.patterns import Node, anything, fusion, op
from lightop._fuse.proof import Proof
from lightop._fuse.vocabulary import Meaning
from lightop._ops.cross_entropy.logits import cross_entropy
from lightop._ops.cross_entropy.patterns import HEAD, LOGITS, WITHOUT_LOGITS, head_loss, is_only_returned

from .common.probes import Case, difference

_FUNCTIONS = ("ForCausalLMLoss", "ForMaskedLMLoss", "fixed_cross_entropy")
_OPTIONS = ("num_items_in_batch", "ignore_index", "shift_labels")
_KNOWN_ARGUMENTS = {"logits", "labels", "vocab_size", "source", "target", "kwargs", *_OPTIONS}


def meaning_of_loss(layer: Any) -> Meaning | None:
    """Reading the property itself may log a warning."""
    function = vars(layer).get("_loss_function") or loss_utils.LOSS_MAPPING.get(
        getattr(layer, "loss_type", None), loss_utils.ForCausalLMLoss
    )
    return _meaning if _is_known(function) and _PROOF.objection() is None else None


def _meaning(
    function: Node,
    logits: Node,
    labels: Node,
    vocab_size: Any,
    num_items_in_batch: Any = None,
    ignore_index: Any = -100,
    shift_labels: Any = None,
    *,
    others: Any = None,
) -> Node:
    options = num_items_in_batch, ignore_index, shift_labels, others
    return op("model_loss", logits, function, labels, vocab_size, *options)


def _is_known(function: Any) -> bool:
    return bool(function == loss_utils.ForCausalLMLoss or function == loss_utils.ForMaskedLMLoss)


def _loss_of(logits: Node) -> Node:
    return op("model_loss", logits, *map(anything, ("function", "labels", "vocab_size", *_OPTIONS, "others")))


def _loss(
    loss: Callable[..., Tensor], rows: Tensor, classes: int, function: Any, labels: Any, vocab_size: Any, **given: Any
) -> Tensor | None:
    """`loss(targets, **options)` is for `classes` logits at each of the leading positions of `rows`."""
    if not _PROOF.stands() or not _is_known(function) or vocab_size != classes:
        return None
    options = {**given, **(given["others"] or {})}
    count, ignore_index, shifted = options["num_items_in_batch"], options["ignore_index"], options["shift_labels"]
    is_causal = function == loss_utils.ForCausalLMLoss
    targets = shifted if is_causal and shifted is not None else labels
    if (
        not isinstance(targets, Tensor)
        or targets.dtype != torch.int64
        or targets.numel() * rows.shape[-1] != rows.numel()
    ):
        return None
    if is_causal and shifted is None:
        targets = F.pad(targets[..., 1:], (0, 1), value=ignore_index)
    # Labels on the host stay there, where the ignored ones can be seen.
    targets = (targets if targets.is_cpu else targets.to(rows.device)).reshape(rows.shape[:-1])
    if count is None:
        return loss(targets, ignore_index=ignore_index, reduction="mean")
    total = loss(targets, ignore_index=ignore_index, reduction="sum")
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)


@fusion("cross-entropy", _loss_of(LOGITS))
def _loss_of_logits(kit: Any, layer: Any, dtype: Any, logits: Tensor, **call: Any) -> Tensor | None:
    if logits.ndim == 0 or type(logits).__name__ == "DTensor":
        return None
    return _loss(functools.partial(cross_entropy, logits), logits, logits.shape[-1], **call)


@fusion(WITHOUT_LOGITS, _loss_of(HEAD), is_only_returned)
def _loss_of_head(kit: Any, layer: Any, dtype: Any, **found: Any) -> Any:
    call = {name: found.pop(name) for name in ("function", "labels", "vocab_size", *_OPTIONS, "others")}
    of_head, classes = head_loss(kit, layer, **found), found["head_weight"].shape[-1 if found["head_is_in_out"] else 0]
    loss = None if of_head is None else _loss(of_head, found["x"], classes, **call)
    return (loss, None) if loss is not None and found["wants_returned"] else loss


class _Probe(torch.nn.Module):
    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        super().__init__()
        self.logits, self.is_fused = torch.nn.Parameter(torch.empty(2, 3, 5)), False
        self.function, self.options = function, options

    def forward(self) -> Any:
        labels = torch.tensor([[4, 1, 0], [2, self.options.get("ignore_index", -100), 3]])
        if not self.is_fused:
            return self.function(self.logits, labels, 5, **self.options)
        defaults = {"num_items_in_batch": None, "ignore_index": -100, "shift_labels": None, "others": self.options}
        return _loss_of_logits(
            None, self, None, self.logits, function=self.function, labels=labels, vocab_size=5, **defaults
        )


def _cases() -> Iterator[Case]:
    options = {"num_items_in_batch": torch.tensor(7), "ignore_index": 1, "shift_labels": torch.tensor([[0, 1, 2]] * 2)}
    for function in (loss_utils.ForCausalLMLoss, loss_utils.ForMaskedLMLoss):
        for own in ({}, options, {"ignore_index": 1, "use_cache": False}):
            yield Case(_Probe(function, own), lambda probe: probe())


def _probe() -> str | None:
    for name in _FUNCTIONS:
        if not inspect.signature(getattr(loss_utils, name)).parameters.keys() <= _KNOWN_ARGUMENTS:
            return f"{name} takes other arguments in this release than its rule"
    return difference(_cases, lambda probe: setattr(probe, "is_fused", True))


_PROOF = Proof("torch", [*((loss_utils, name) for name in _FUNCTIONS), (F, "cross_entropy")], _probe)
