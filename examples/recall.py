"""Train small models on key-value recall, and compare how many pairs they can hold.

    python examples/recall.py

A model reads pairs of a key and a value, then the keys alone in another order, and must give each
key's value. Softmax attention keeps every pair; the linear types have a state of fixed size.
"""

import torch
from _training import make_encoder, make_parser, print_table, train
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fast_transformers.masking import TriangularCausalMask

TYPES = ["full", "causal-linear", "delta"]
PAIRS = [8, 16, 32, 64, 128]
KEYS, VALUES = 256, 32
BLANK = VALUES  # Stands beside a key whose value is asked for.
WIDTH, HEADS = 64, 2
BATCH_PAIRS, TEST_PAIRS = 512, 8192


def draw(pairs: int, samples: int, data: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Keys and values (samples, 2 · pairs), and the answers (samples, pairs) to the second half."""
    keys = torch.rand(samples, KEYS, generator=data).topk(pairs).indices
    values = torch.randint(VALUES, (samples, pairs), generator=data)
    order = torch.rand(samples, pairs, generator=data).argsort()
    return (
        torch.cat([keys, keys.gather(1, order)], 1),
        torch.cat([values, torch.full_like(values, BLANK)], 1),
        values.gather(1, order),
    )


class Recaller(nn.Module):
    """One layer is enough, because a key and its value share a position."""

    def __init__(self, attention_type: str) -> None:
        super().__init__()
        self.key_embedding = nn.Embedding(KEYS, WIDTH)
        self.value_embedding = nn.Embedding(VALUES + 1, WIDTH)
        self.encoder = make_encoder(attention_type, WIDTH, HEADS, n_layers=1)
        self.head = nn.Linear(WIDTH, VALUES)

    def forward(self, keys: Tensor, values: Tensor) -> Tensor:
        """Logits (N, pairs, VALUES) for the second half."""
        length = keys.shape[1]
        x = self.key_embedding(keys) + self.value_embedding(values)
        return self.head(self.encoder(x, TriangularCausalMask(length))[:, length // 2 :])


def batch_loss(model: nn.Module, data: torch.Generator) -> Tensor:
    pairs = PAIRS[torch.randint(len(PAIRS), (), generator=data)]
    keys, values, answers = draw(pairs, BATCH_PAIRS // pairs, data)
    return cross_entropy(model(keys, values).flatten(0, 1), answers.flatten())


@torch.no_grad()
def accuracy(model: nn.Module, pairs: int, seed: int) -> float:
    keys, values, answers = draw(pairs, TEST_PAIRS // pairs, torch.Generator().manual_seed(seed))
    return (model(keys, values).argmax(2) == answers).float().mean().item()


def main(argv: list[str] | None = None) -> None:
    args = make_parser(__doc__, steps=2000).parse_args(argv)
    rows = []
    for name in TYPES:
        torch.manual_seed(args.seed)
        model = Recaller(name)
        _, seconds = train(name, model, batch_loss, steps=args.steps, rate=5e-3, seed=args.seed)
        scores = [f"{accuracy(model, pairs, args.seed + 1):.1%}" for pairs in PAIRS]
        rows.append([name, *scores, f"{seconds:.0f} s"])
    print_table(["Pairs", *map(str, PAIRS), "Training"], rows)


if __name__ == "__main__":
    main()
