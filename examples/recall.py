"""Train small models on multi-query associative recall, and compare how many pairs they hold.

    python examples/recall.py

A model reads keys, each followed by its value. Then it gets the keys in another order, and must
give each one's value (Arora et al. 2023). Softmax attention keeps every pair. The other types all
have a state of the same size, and either add to it or write to it by the delta rule.
"""

import torch
from _training import make_encoder, make_parser, positive, print_table, train
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

NO_DECAY = "delta-no-decay"  # The delta rule alone: like linear attention, it lets nothing fade.
TYPES = ["full", "causal-linear", "delta", NO_DECAY]
PAIRS = [8, 16, 32, 64, 128]
KEYS, VALUES = 256, 32  # In the vocabulary, the values come first.
WIDTH, HEADS = 64, 2
BATCH_PAIRS, TEST_PAIRS = 256, 4096


def draw(pairs: int, samples: int, data: torch.Generator) -> tuple[Tensor, Tensor]:
    """Tokens (samples, 3 · pairs), and the answers (samples, pairs) to the last third."""
    keys = VALUES + torch.rand(samples, KEYS, generator=data).topk(pairs).indices
    values = torch.randint(VALUES, (samples, pairs), generator=data)
    order = torch.rand(samples, pairs, generator=data).argsort()
    stored = torch.stack([keys, values], 2).flatten(1)
    return torch.cat([stored, keys.gather(1, order)], 1), values.gather(1, order)


class Recaller(nn.Module):
    """One layer is enough for any type, because each position also holds the token before it."""

    def __init__(self, attention_type: str) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VALUES + KEYS, WIDTH // 2)
        kind = "delta" if attention_type == NO_DECAY else attention_type
        self.encoder = make_encoder(kind, WIDTH, HEADS, n_layers=1, causal=True)
        self.head = nn.Linear(WIDTH, VALUES)
        if attention_type == NO_DECAY:
            decay = self.encoder.layers[0].attention.inner_attention.decay_projection
            decay.requires_grad_(False).bias.fill_(30)  # Its sigmoid is 1 in float32.

    def forward(self, tokens: Tensor) -> Tensor:
        """Logits (N, pairs, VALUES) for the last third."""
        x = self.embedding(tokens)
        x = torch.cat([pad(x, (0, 0, 1, -1)), x], 2)
        return self.head(self.encoder(x)[:, tokens.shape[1] // 3 * 2 :])


def batch_loss(model: nn.Module, data: torch.Generator) -> Tensor:
    pairs = PAIRS[torch.randint(len(PAIRS), (), generator=data)]
    tokens, answers = draw(pairs, BATCH_PAIRS // pairs, data)
    return cross_entropy(model(tokens).flatten(0, 1), answers.flatten())


@torch.no_grad()
def accuracy(model: nn.Module, pairs: int, data: torch.Generator) -> float:
    tokens, answers = draw(pairs, TEST_PAIRS // pairs, data)
    return (model(tokens).argmax(2) == answers).float().mean().item()


def accuracies(attention_type: str, steps: int, seed: int) -> list[float]:
    """Trains a model, and tests it on each number of pairs."""
    torch.manual_seed(seed)
    model = Recaller(attention_type)
    train(f"{attention_type}, seed {seed}", model, batch_loss, steps=steps, rate=1e-2, seed=seed)
    fresh = torch.Generator().manual_seed(seed + 1)
    return [accuracy(model, pairs, fresh) for pairs in PAIRS]


def summary(shares: tuple[float, ...]) -> str:
    """The mean, and for several seeds the farthest that one lies from it."""
    mean = sum(shares) / len(shares)
    spread = max(abs(share - mean) for share in shares)
    return f"{mean:.1%}" + (f" ±{100 * spread:.1f}" if len(shares) > 1 else "")


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, steps=1200)
    parser.add_argument("--seeds", type=positive, default=1, help="how many, from --seed on")
    parser.add_argument("--types", nargs="+", default=TYPES, help="causal attention types")
    args = parser.parse_args(argv)
    rows = []
    for name in args.types:
        runs = [accuracies(name, args.steps, args.seed + run) for run in range(args.seeds)]
        rows.append([name, *map(summary, zip(*runs, strict=True))])
    print_table(["Pairs", *map(str, PAIRS)], rows)


if __name__ == "__main__":
    main()
