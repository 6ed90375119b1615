"""Compare how fast three attentions learn to copy, after Katharopoulos et al. 2020.

    python examples/copy_task.py

A sequence is 0 w 0 w for a random word w, and the loss is that of predicting the second w.
Reformer is not strictly causal: later tokens move its chunks, which could flatter its loss. So the
accuracy is that of generating the copy token by token, when there are no later tokens to see.
"""

from pathlib import Path

import torch
from _training import make_encoder, make_parser, print_table, train
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fast_transformers.masking import TriangularCausalMask

TYPES = {
    "full": {},
    "causal-linear": {},
    "reformer": {"chunk_size": 16, "bits": 4, "rounds": 2, "masked": True},
}
SYMBOLS, WORD = 10, 63
WIDTH, HEADS, LAYERS = 64, 4, 2
BATCH, TEST_WORDS = 16, 32
SMOOTHING = 10  # Steps in each point of the plot, and in the final loss.


def draw(samples: int, data: torch.Generator) -> Tensor:
    """Sequences (samples, 2 · (WORD + 1))."""
    half = torch.randint(1, SYMBOLS + 1, (samples, WORD + 1), generator=data)
    half[:, 0] = 0
    return half.repeat(1, 2)


class LanguageModel(nn.Module):
    def __init__(self, attention_type: str) -> None:
        super().__init__()
        self.embedding = nn.Embedding(SYMBOLS + 1, WIDTH)
        self.positions = nn.Parameter(torch.randn(2 * (WORD + 1), WIDTH))
        options = TYPES[attention_type]
        self.encoder = make_encoder(attention_type, WIDTH, HEADS, n_layers=LAYERS, **options)
        self.head = nn.Linear(WIDTH, SYMBOLS + 1)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        x = self.embedding(tokens) + self.positions[:length]
        return self.head(self.encoder(x, TriangularCausalMask(length)))


def batch_loss(model: nn.Module, data: torch.Generator) -> Tensor:
    tokens = draw(BATCH, data)
    logits = model(tokens[:, :-1])[:, -WORD:]
    return cross_entropy(logits.flatten(0, 1), tokens[:, -WORD:].flatten())


@torch.no_grad()
def accuracy(model: nn.Module, seed: int) -> float:
    """The share of right symbols in greedily generated copies."""
    expected = draw(TEST_WORDS, torch.Generator().manual_seed(seed))
    tokens = expected[:, :-WORD]
    for _ in range(WORD):  # Reformer has no recurrent form, so every type reads the prefix again.
        tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(2)], 1)
    return (tokens == expected)[:, -WORD:].float().mean().item()


def plot(curves: dict[str, list[float]]) -> Figure:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, losses in curves.items():
        points = torch.tensor([*enumerate(losses, 1)]).split(SMOOTHING)
        axes.plot(*torch.stack([piece.mean(0) for piece in points]).T, label=name)
    axes.set(xlabel="step", ylabel="cross entropy of the copy (nats)", yscale="log")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, steps=600)
    parser.add_argument("--plot", type=Path, default="copy_task.png", help="the PNG file to write")
    args = parser.parse_args(argv)
    if args.plot.suffix.lower() != ".png" or args.plot.is_dir() or not args.plot.parent.is_dir():
        parser.error(f"--plot is {str(args.plot)!r}, but must be a .png file in an existing folder")

    rows, curves = [], {}
    for name in TYPES:
        torch.manual_seed(args.seed)
        model = LanguageModel(name)
        losses, seconds = train(
            name, model, batch_loss, steps=args.steps, rate=3e-3, seed=args.seed
        )
        curves[name] = losses
        final = torch.tensor(losses[-SMOOTHING:]).mean()
        copied = accuracy(model, args.seed + 1)
        rows.append([name, f"{final:.4f}", f"{copied:.1%}", f"{seconds:.0f} s"])
    print_table(["Attention", "Final loss", "Symbols copied", "Training"], rows)
    plot(curves).savefig(args.plot, dpi=120)


if __name__ == "__main__":
    main()
