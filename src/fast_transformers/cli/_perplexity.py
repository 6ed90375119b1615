"""`fast-transformers perplexity`: how well a model predicts a text, with each type of attention."""

import time
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from .._swap import swap_attention
from ..builders import AttentionBuilder
from ..models import LanguageModel
from ._arguments import LONGEST_CONTEXT
from ._model import as_failures, load
from ._terminal import BadArgument, Failure, progress_bar
from ._text import read_text

_AS_LOADED = "as loaded"
_USUAL_CONTEXT = 2048  # For a model that does not say what it was trained on.


def run(
    model: str,
    file: Path,
    attention: list[str] | None,
    context: int | None,
    max_tokens: int | None,
    dtype: str | None,
    device: str,
    quantize: bool,
    **options: Any,
) -> None:
    names = attention or [_AS_LOADED]
    for name in attention or ():
        if fault := AttentionBuilder()._fault_in(name):
            raise BadArgument(fault)
    text = read_text(file)[0].decode()
    loaded, tokenizer = load(model, dtype, device, quantize)
    tokens = tokenizer.encode(text, None, raw=True)[:max_tokens]
    if len(tokens) < 2:
        raise Failure(f"{file} has only one token, so there is nothing to predict")
    context = context or min(loaded.trained_length or _USUAL_CONTEXT, LONGEST_CONTEXT)
    layers: Any = loaded.encoder.layers
    originals = [layer.attention.inner_attention for layer in layers] if attention else []

    def choose(name: str) -> None:
        for layer, original in zip(layers, originals, strict=False):
            layer.attention.inner_attention = original
        if attention:
            own = AttentionBuilder()._options_of(name)
            with as_failures(), torch.random.fork_rng([]):
                torch.manual_seed(0)  # For new gates.
                swap_attention(
                    loaded,
                    name,
                    _softmax_layers(originals),
                    **{key: x for key, x in options.items() if key in own},
                )

    for name in names:  # Any refusal comes before the minutes of work.
        choose(name)
    table = Table(
        "Attention", "Perplexity", "Loss", "Tokens", "Context", "Seconds", box=box.MARKDOWN
    )
    for name in names:
        choose(name)
        start = time.perf_counter()
        loss = _mean_loss(loaded, torch.tensor(tokens, device=device), context, name)
        figures = f"{loss.exp():.3f}", f"{loss:.4f}", f"{len(tokens) - 1:,}", f"{context:,}"
        table.add_row(name, *figures, f"{time.perf_counter() - start:.1f}")
    Console(width=120).print(table)


def _softmax_layers(attentions: list[Any]) -> list[int] | None:
    """A hybrid's recurrent layers have trained gates, which a swap would throw away."""
    return [i for i, x in enumerate(attentions) if hasattr(x, "softmax_temp")] or None


@torch.no_grad()
def _mean_loss(model: LanguageModel, tokens: torch.Tensor, context: int, name: str) -> torch.Tensor:
    """The text goes in pieces of `context`. Each token but the first is predicted once."""
    pieces = list(zip(tokens[:-1].split(context), tokens[1:].split(context), strict=True))
    total = 0.0
    with progress_bar() as bar, as_failures():
        task = bar.add_task(name, total=len(tokens) - 1)
        for piece, targets in pieces:
            bar.refresh()
            total += model.loss(piece[None], targets=targets[None]).item() * len(piece)
            bar.advance(task, len(piece))
    return torch.tensor(total / (len(tokens) - 1), dtype=torch.float64)
