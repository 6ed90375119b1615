"""The end-to-end speed-up of transformers models on our kernels: reading a prompt, on a CPU."""

import argparse
import copy
import timeit

import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM, Qwen3_5ForCausalLM, Qwen3_5TextConfig

from fast_transformers.integrations.huggingface import use_attention, use_native_delta


def smollm2() -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", attn_implementation="sdpa"
    )


def random_qwen3_5() -> torch.nn.Module:
    """One period of the hybrid stack: three delta layers, then a softmax layer."""
    config = Qwen3_5TextConfig(
        vocab_size=8192,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
    )
    return Qwen3_5ForCausalLM(config).eval()


def compare(stock: torch.nn.Module, delta: bool, length: int, repeats: int) -> list[str]:
    """The best times before and after, their ratio, and how far the last token's logits move."""
    ours = use_attention(copy.deepcopy(stock), "full")
    if delta:
        use_native_delta(ours)
    tokens = torch.randint(stock.config.vocab_size, (1, length))

    @torch.inference_mode()
    def read(model: torch.nn.Module) -> torch.Tensor:
        return model(tokens, logits_to_keep=1).logits

    difference = (read(ours) - read(stock)).abs().max().item()  # Also warms both up.
    # Taking turns exposes both to the same changes in the machine's load.
    rounds = [
        [timeit.timeit(lambda model=model: read(model), number=1) for model in (stock, ours)]
        for _ in range(repeats)
    ]
    before, after = map(min, zip(*rounds, strict=True))
    return [f"{before:.3f}", f"{after:.3f}", f"{before / after:.2f}×", f"{difference:.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    if min(args.length, args.repeats) < 1:
        parser.error("--length and --repeats must be at least 1")

    torch.manual_seed(0)
    title = f"{args.length} tokens, {args.dtype}, {torch.get_num_threads()} threads"
    table = Table("model", "stock, s", "ours, s", "speed-up", "logits differ by", title=title)
    for name, load, delta in ("SmolLM2-135M", smollm2, False), ("Qwen3.5", random_qwen3_5, True):
        model = load().to(getattr(torch, args.dtype))
        table.add_row(name, *compare(model, delta, args.length, args.repeats))
    Console().print(table)


if __name__ == "__main__":
    main()
