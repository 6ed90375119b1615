"""What the three training examples share: a small transformer, the loop and the table."""

import argparse
import time
from collections.abc import Callable

import torch
from rich.box import MARKDOWN
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor, nn

from fast_transformers.builders import TransformerEncoderBuilder


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be at least 1")
    return int(text)


def make_parser(doc: str, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument(
        "--steps", type=positive, default=steps, help="updates of each model (default: %(default)s)"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the data")
    return parser


def make_encoder(attention_type: str, width: int, heads: int, **options) -> nn.Module:
    """A transformer without dropout, since fresh data at every step cannot be overfitted."""
    return TransformerEncoderBuilder.from_kwargs(
        attention_type=attention_type,
        n_heads=heads,
        query_dimensions=width // heads,
        value_dimensions=width // heads,
        feed_forward_dimensions=2 * width,
        norm_first=True,
        dropout=0,
        attention_dropout=0,
        **options,
    ).get()


def train(
    name: str,
    model: nn.Module,
    batch_loss: Callable[[nn.Module, torch.Generator], Tensor],
    *,
    steps: int,
    rate: float,
    seed: int,
) -> tuple[list[float], float]:
    """Each step's loss, and the seconds taken. Leaves the model in eval mode."""
    # The data has its own generator, so that all models see the same batches.
    data = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    # Warm up over the first tenth of the steps, and cool down over the last third.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, 10 * (step + 1) / steps, 3 * (1 - step / steps))
    )
    losses = []
    start = time.perf_counter()
    for _ in track(range(steps), name, console=Console(stderr=True)):
        loss = batch_loss(model, data)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    model.eval()
    return losses, time.perf_counter() - start


def print_table(header: list[str], rows: list[list[str]]) -> None:
    table = Table(*header, box=MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console().print(table)
