"""LoRA: docs/operators.md#lora"""
