"""Quantises a pretrained chat model to 4 bits, saves a standard checkpoint, opens that, and asks it a question."""

import tempfile

import transformers

import lightop.torch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

with tempfile.TemporaryDirectory() as folder:
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    lightop.torch.quantize(model, "w4a16", group_size=32).save_pretrained(folder)
    chat = transformers.pipeline("text-generation", lightop.torch.load_quantized(folder), tokenizer=NAME)
    answer = chat([{"role": "user", "content": "What is the capital of France?"}], max_new_tokens=20, do_sample=False)
    print(answer[0]["generated_text"][-1]["content"])
