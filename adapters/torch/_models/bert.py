"""Hugging Face's BERT."""

from typing import Any

from torch import Tensor
from transformers.models.bert import modeling_bert as stock

from .. import functional
from .parts import DROPOUT, LAYER_NORM, add_and_normalise, drop_rate, has_kernels, objection_to, split_bias
from .rule import rule
from .transformers_parts import GELU, approximation_of


@rule("bias + GELU", digests="e72a6565")
class BertIntermediate(stock.BertIntermediate):
    def objection(self) -> str | None:
        return objection_to(self, intermediate_act_fn=GELU)

    def forward(self, hidden_states: Tensor) -> Any:
        if self.objection() or not has_kernels(hidden_states):
            return super().forward(hidden_states)
        approximate = approximation_of(self.intermediate_act_fn)
        return functional.bias_gelu(*split_bias(self.dense, hidden_states), approximate=approximate)


class _Output:
    def objection(self: Any) -> str | None:
        return objection_to(self, dropout=DROPOUT, LayerNorm=LAYER_NORM)

    def forward(self: Any, hidden_states: Tensor, input_tensor: Tensor) -> Any:
        if self.objection() or not has_kernels(hidden_states):
            return super().forward(hidden_states, input_tensor)  # type: ignore[misc]
        x, bias = split_bias(self.dense, hidden_states)
        return add_and_normalise(self.LayerNorm, x, bias, input_tensor, drop_rate(self.dropout))


_output_rule = rule("bias + dropout + residual + norm", digests="6c83cf8c")


@_output_rule
class BertSelfOutput(_Output, stock.BertSelfOutput): ...


@_output_rule
class BertOutput(_Output, stock.BertOutput): ...
