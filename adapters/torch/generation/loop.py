"""The decoding loop. Processors, criteria, the streamer and the generator see just the calls that transformers' makes.

Only a graph's step runs ahead: it is queued before the host learns whether the last token ended the text, so the device
never waits for that answer. A step that was not needed has written to a slot of the cache that nothing reads.
"""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from . import LOG, cuda
from .cache import CACHE, compact, is_plain, is_the_callers
from .minimums import with_quick_minimums
from .steps import Steps
from .twin import has_own_hooks
from .user_code import is_users


def decode(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    streamer: Any,
    **model_kwargs: Any,
) -> Any:
    settings = generation_config
    if objection := _late_objection(model, model_kwargs.get(CACHE)):
        LOG.info("model.generate runs the call: %s", objection)
        return model._sample(
            input_ids, logits_processor, stopping_criteria, settings, streamer=streamer, **model_kwargs
        )

    keeps = settings.return_dict_in_generate
    all_scores: tuple[Tensor, ...] | None = () if keeps and settings.output_scores else None
    all_logits: tuple[Tensor, ...] | None = () if keeps and settings.output_logits else None
    pads = any(hasattr(each, "eos_token_id") for each in stopping_criteria)
    pad = settings._pad_token_tensor.to(input_ids.device) if pads else None
    is_done = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
    end = stopping_criteria.max_length or settings.max_length
    # Beyond its table of positions a step may fail, so it runs only if it is needed.
    last_ahead = min(end - 1, getattr(model.config, "max_position_embeddings", None) or math.inf)

    def next_inputs() -> Any:
        return model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **model_kwargs)

    outputs = model._prefill(input_ids, settings, model_kwargs)
    callbacks = [*logits_processor, *stopping_criteria, streamer]
    has_callbacks = any(is_users(each) or hasattr(each, "_prefix_allowed_tokens_fn") for each in callbacks)
    process = with_quick_minimums(logits_processor)
    with Steps(model, has_callbacks) as steps:
        while True:
            model_kwargs = model._update_model_kwargs_for_generation(outputs, model_kwargs)
            logits = outputs.logits[:, -1].to(input_ids.device, torch.float32, copy=True)
            del outputs  # the prompt's may be large
            scores = process(input_ids, logits)
            all_scores = None if all_scores is None else (*all_scores, scores)
            all_logits = None if all_logits is None else (*all_logits, logits)
            tokens = _drawn(scores) if settings.do_sample else scores.argmax(-1)
            tokens = tokens if pad is None else torch.where(is_done, pad, tokens)
            input_ids = torch.cat([input_ids, tokens[:, None]], -1)
            is_done = is_done | stopping_criteria(input_ids, all_scores)

            fetch = cuda.start_fetching([is_done] if streamer is None else [is_done, tokens])
            inputs = next_inputs() if steps.has_graph and input_ids.shape[1] <= last_ahead else None
            if inputs is not None:
                steps.run_ahead(inputs)
            fetched = fetch()
            if streamer is not None:
                streamer.put(fetched[1])
            if fetched[0].all():
                break
            outputs = steps.take(inputs or next_inputs(), end - input_ids.shape[1])

    if streamer is not None:
        streamer.end()
    cache = model_kwargs.get(CACHE)
    if is_plain(cache) and (keeps or is_the_callers(cache)):
        compact(cache)
    if not keeps:
        return input_ids
    results: dict[str, Any] = {"sequences": input_ids, "scores": all_scores, "logits": all_logits}
    return GenerateDecoderOnlyOutput(**results, **{CACHE: cache})


def _late_objection(model: Any, cache: Any) -> str | None:
    """transformers has now made the cache, and PEFT has hooked the layers for a batch of mixed adapters."""
    if not is_plain(cache):
        return "its cache is no DynamicCache of keys and values alone"
    return "a layer has a hook" if any(map(has_own_hooks, model.modules())) else None


def _drawn(scores: Tensor) -> Tensor:
    with cuda.CAPTURE_LOCK:
        return torch.multinomial(scores.softmax(-1), 1).squeeze(1)
