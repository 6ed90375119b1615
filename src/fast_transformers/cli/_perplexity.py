"""`fast-transformers perplexity`: how well a model predicts a text, with each type of attention."""

import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor

from .._swap import swap_attention
from ..builders import AttentionBuilder
from ..models import LanguageModel
from ._arguments import LONGEST_CONTEXT
from ._model import as_failures, load
from ._terminal import BadArgument, Failure, harmless, progress_bar
from ._text import read_characters

_AS_LOADED = "as loaded"
_NO_TARGET = -100
_USUAL_CONTEXT = 2048  # For a model that does not say what it was trained on.


def run(
    model: str,
    file: Path,
    encoding: str | None,
    attention: list[str] | None,
    context: int | None,
    max_tokens: int | None,
    dtype: str | None,
    device: str,
    quantize: bool,
    quantize_attention: bool,
    **options: Any,
) -> None:
    names = attention or [_AS_LOADED]
    for name in attention or ():
        if fault := AttentionBuilder()._fault_in(name):
            raise BadArgument(fault)
    text, encoding = read_characters(file, encoding)
    loaded, tokenizer = load(model, dtype, device, quantize, quantize_attention)
    opening, tokens = tokenizer.encode_text(text)
    context = context or min(loaded.trained_length or _USUAL_CONTEXT, LONGEST_CONTEXT)
    if context < len(opening):
        raise BadArgument(f"--context must hold the {len(opening)} tokens that start each text")
    tokens = (opening + tokens)[:max_tokens][len(opening) :]
    if (count := len(tokens) - (not opening)) < 1:
        raise Failure(f"{file} has too few tokens, so there is nothing to predict")
    layers: Any = loaded.encoder.layers
    originals = [layer.attention.inner_attention for layer in layers] if attention else []

    def choose(name: str) -> None:
        for layer, original in zip(layers, originals, strict=False):
            layer.attention.inner_attention = original
        if attention:
            own = AttentionBuilder()._options_of(name)
            with as_failures(), torch.random.fork_rng([]):
                torch.manual_seed(0)  # For new gates.
                swap_attention(loaded, name, **{key: x for key, x in options.items() if key in own})

    for name in names:  # Any refusal comes before the minutes of work.
        choose(name)
    table = Table(
        "Attention", "Perplexity", "Loss", "Tokens", "Context", "Seconds", box=box.MARKDOWN
    )
    for name in names:
        choose(name)
        start = time.perf_counter()
        loss = _mean_loss(loaded, _pieces(opening, tokens, context, device), count, name)
        figures = f"{loss.exp():.3f}", f"{loss:.4f}", f"{count:,}", f"{context:,}"
        table.add_row(name, *figures, f"{time.perf_counter() - start:.1f}")
    print(f"text: {harmless(str(file))}, read as {encoding}", file=sys.stderr)
    Console(width=120).print(table)


def _pieces(
    opening: list[int], tokens: list[int], context: int, device: str
) -> Iterator[tuple[Tensor, Tensor]]:
    """At most `context` tokens to read, and what each predicts. No token is predicted twice.

    A piece starts with the tokenizer's `opening`, or if there is none, with the token before it.
    """
    unscored = max(len(opening) - 1, 0)
    size = context - unscored
    for first in range(0 if opening else 1, len(tokens), size):
        targets = tokens[first : first + size]
        piece = (opening or [tokens[first - 1]]) + targets[:-1]
        yield torch.tensor([piece, [_NO_TARGET] * unscored + targets], device=device).split(1)


@torch.no_grad()
def _mean_loss(
    model: LanguageModel, pieces: Iterable[tuple[Tensor, Tensor]], count: int, name: str
) -> Tensor:
    """Over the `count` targets of all the pieces."""
    total = 0.0
    with progress_bar() as bar, as_failures():
        task = bar.add_task(name, total=count)
        for piece, targets in pieces:
            bar.refresh()
            scored = int((targets != _NO_TARGET).sum())
            total += model.loss(piece, targets=targets).item() * scored
            bar.advance(task, scored)
    return torch.tensor(total / count, dtype=torch.float64)
