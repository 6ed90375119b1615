"""What the rows and the quality figures of LoRA share: the model, with rank 16 on all Linears."""

from typing import Any

import torch
from torch import Tensor

SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOKENS = 512


def adapted(name: str, precision: str) -> Any:
    """`precision` is "int8", or a dtype in which the model stays untouched."""
    import peft
    import transformers

    from fast_transformers import quantize

    transformers.logging.disable_progress_bar()
    dtype = "float32" if precision == "int8" else precision
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if precision == "int8":
        quantize(model)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model, generator = peft.get_peft_model(model, config), torch.Generator().manual_seed(0)
    for key, x in model.named_parameters():
        if "lora_A" in key:  # As PEFT draws them, but the same in every precision.
            x.data.uniform_(-(x.shape[1] ** -0.5), x.shape[1] ** -0.5, generator=generator)
    return model.train()


def optimizer_for(model: Any) -> torch.optim.Optimizer:
    """Trainer's default."""
    trained = [x for x in model.parameters() if x.requires_grad]
    return torch.optim.AdamW(trained, lr=2e-4, weight_decay=0.0, fused=True)


def step(model: Any, optimizer: torch.optim.Optimizer, tokens: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    return loss.detach()
