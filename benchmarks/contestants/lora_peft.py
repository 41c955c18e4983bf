"""A LoRA step as peft's users take it."""

import peft
import torch
import transformers
from transformers import LlamaForCausalLM

from benchmarks import lora


def make(adapter: str, targets: list[str] | str):
    transformers.set_seed(0)
    base = LlamaForCausalLM.from_pretrained(lora.MODEL, dtype=torch.float32)
    config = peft.LoraConfig(r=lora.RANK, target_modules=targets, task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config).train()
    model.save_pretrained(adapter)
    weights, ids = [x for x in model.parameters() if x.requires_grad], torch.tensor(lora.ids())
    optimizer = torch.optim.AdamW(weights, lora.RATE, weight_decay=0, fused=True)
    inputs, labels = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()

    def turn():
        loss = model(inputs, labels=labels, shift_labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return turn
