"""What `optimize` turns Hugging Face's norms into. Each gives its result the dtype that the original does."""

from ._models.llama import LlamaRMSNorm
from ._models.t5 import T5LayerNorm

__all__ = ["LlamaRMSNorm", "T5LayerNorm"]
