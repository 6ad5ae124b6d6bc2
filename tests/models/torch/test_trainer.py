"""An optimised language model under transformers' Trainer follows the stock one's loss curve."""

import copy

import pytest
import torch
import transformers

import lightop.torch as ops
from tests.models.torch.family import called_ops

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def padded(samples):
    """A sample's first tokens are its prompt. So batches differ in length, and in how many labels count."""
    ids = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)
    places, lengths = torch.arange(ids.shape[1]), torch.tensor([len(each) for each in samples])[:, None]
    labels = ids.masked_fill((places >= lengths) | (places < lengths // 3), -100)
    return {"input_ids": ids, "attention_mask": (places < lengths).long(), "labels": labels}


def curve(model, samples, folder, device, **settings):
    """Each step's loss and the norm of its gradient, and then the loss in evaluation."""
    options = {"per_device_train_batch_size": 2, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    options |= {"use_cpu": device == "cpu", "remove_unused_columns": False, "dataloader_pin_memory": False}
    arguments = transformers.TrainingArguments(folder, report_to=[], **options | settings)
    trainer = transformers.Trainer(model, arguments, train_dataset=samples, data_collator=padded)
    trainer.train()
    steps = [(each["loss"], each["grad_norm"]) for each in trainer.state.log_history if "grad_norm" in each]
    return torch.tensor(steps), trainer.evaluate(samples[:4])["eval_loss"]


@pytest.mark.parametrize(
    ("keep_logits", "checkpointing", "has_lora"),
    [(True, None, False), (False, False, False), (False, True, False), (False, False, True)],
)
@pytest.mark.sampled(2)
def test_with_accumulation_checkpointing_and_lora(device, tmp_path, keep_logits, checkpointing, has_lora):
    """`checkpointing` says whether it is reentrant."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.Qwen3Config(
        vocab_size=300, num_key_value_heads=2, head_dim=8, tie_word_embeddings=True, **sizes
    )
    stock, samples = transformers.Qwen3ForCausalLM(config), [torch.randint(3, 30, (6 + n % 11,)) for n in range(24)]
    if has_lora:
        import peft

        stock = peft.get_peft_model(stock, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    model = ops.optimize(copy.deepcopy(stock), keep_logits=keep_logits)
    settings = {"gradient_accumulation_steps": 3, "max_steps": 8, "learning_rate": 3e-3}
    if checkpointing is not None:
        settings |= {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": checkpointing}}
    want, got = (curve(each, samples, tmp_path, device, **settings) for each in (stock, model))
    assert want[0][-1, 0] < want[0][0, 0]
    torch.testing.assert_close(got, want, rtol=1e-3, atol=0)

    batch = {name: tensor.to(device) for name, tensor in padded(samples[:2]).items()}
    assert "cross_entropy" in called_ops(lambda: model.train()(**batch))
    assert (model(**batch).logits is not None) == keep_logits


@pytest.mark.full
def test_a_pretrained_model(device, tmp_path):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
        stock = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    except OSError as failure:
        pytest.skip(f"{PRETRAINED} cannot be loaded: {failure}")
    texts = [f"What is {n} times {n + 3}? " * (1 + n % 3) + f"It is {n * (n + 3)}, of course." * 12 for n in range(24)]
    samples = [torch.tensor(tokenizer(text).input_ids) for text in texts]
    model, settings = ops.optimize(copy.deepcopy(stock), keep_logits=False), {"max_steps": 8, "learning_rate": 5e-5}
    want, got = (curve(each, samples, tmp_path, device, **settings) for each in (stock, model))
    assert want[0][-1, 0] < 0.5 * want[0][0, 0]
    torch.testing.assert_close(got, want, rtol=2e-3, atol=1e-5)  # the last steps are near zero
    batch = {name: tensor.to(device) for name, tensor in padded(samples[:2]).items()}
    assert model.train()(**batch).logits is None
