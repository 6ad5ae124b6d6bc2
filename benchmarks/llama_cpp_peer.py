"""Times llama.cpp on a Llama of a given shape, in a Q4_0 file of random weights."""

import importlib
import importlib.util
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np


def is_installed() -> bool:
    return bool(shutil.which("llama-bench") and importlib.util.find_spec("gguf"))


def seconds_a_token(config: Any, prompt: int, tokens: int, threads: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        _write(path := Path(folder, "random.gguf"), config)
        options = {"m": path, "t": threads, "p": 0, "d": prompt, "n": tokens, "r": 2, "ngl": 0, "o": "json"}
        command = ["llama-bench", *(word for flag, value in options.items() for word in (f"-{flag}", str(value)))]
        (result,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return 1 / float(result["avg_ts"])


def _write(path: Path, config: Any) -> None:
    """With the types that `llama-quantize` gives: the head is Q6_K, and so is an embedding that is tied to it."""
    gguf, random = importlib.import_module("gguf"), np.random.default_rng(0)
    width, inner, kv_width = config.hidden_size, config.intermediate_size, config.num_key_value_heads * config.head_dim
    file = gguf.GGUFWriter(path, "llama")
    file.add_tokenizer_model("none")
    file.add_vocab_size(config.vocab_size)
    file.add_context_length(config.max_position_embeddings)
    file.add_block_count(config.num_hidden_layers)
    file.add_embedding_length(width)
    file.add_feed_forward_length(inner)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)

    def add_matrix(name: str, outs: int, ins: int, is_head: bool = False) -> None:
        kind = gguf.GGMLQuantizationType["Q6_K" if is_head else "Q4_0"]
        elements, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(256, size=(outs, ins // elements, size), dtype=np.uint8)
        blocks.view(np.float16)[..., -1 if is_head else 0] = 1e-4 if is_head else 4e-3  # each block's scale
        file.add_tensor(f"{name}.weight", blocks.reshape(outs, -1), raw_dtype=kind)

    add_matrix("token_embd", config.vocab_size, width, config.tie_word_embeddings)
    if not config.tie_word_embeddings:
        add_matrix("output", config.vocab_size, width, True)
    file.add_tensor("output_norm.weight", np.ones(width, np.float32))
    outs = {"attn_q": width, "attn_k": kv_width, "attn_v": kv_width, "attn_output": width}
    for layer in range(config.num_hidden_layers):
        for name, count in (outs | {"ffn_gate": inner, "ffn_up": inner}).items():
            add_matrix(f"blk.{layer}.{name}", count, width)
        add_matrix(f"blk.{layer}.ffn_down", width, inner)
        for name in ("attn_norm", "ffn_norm"):
            file.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, np.float32))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
