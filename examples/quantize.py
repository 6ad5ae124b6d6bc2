"""Quantises a pretrained chat model to 4 bits, and asks it a question."""

import transformers

import lightop.torch

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = lightop.torch.quantize(transformers.AutoModelForCausalLM.from_pretrained(NAME), "w4a16", group_size=32)
chat = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
lightop.torch.generate(model, **prompt, max_new_tokens=40, streamer=streamer)
