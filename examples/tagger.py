"""Restore the removed spaces of a text with convolutions, with and without GlobalGate.

    python examples/tagger.py [TEXT_FILE]

The convolutions see only a few characters to each side. Between them, GlobalGate adds a memory of
the whole piece of text. The last tenth of the text is held out, and F1 is that of its spaces.
"""

import sys
import time
import unicodedata
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import chardet
import torch
from _training import make_parser, print_table, train
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from fast_transformers.attention import FullAttention, LinearAttention
from fast_transformers.classic import GlobalGate

WIDTH, LAYERS = 64, 4
BATCH, PIECE, LONG_PIECE = 16, 128, 4096
FEWEST = 10 * PIECE  # Characters, so that a whole piece is held out.
GATES = {
    "none": lambda: None,
    "softmax": lambda: GlobalGate(WIDTH, attention=FullAttention(attention_dropout=0)),
    "linear": lambda: GlobalGate(WIDTH, attention=LinearAttention(WIDTH)),
}


def read(path: Path) -> str:
    data = path.read_bytes()
    found = chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True, compat_names=False)
    if found["encoding"] is None:
        raise ValueError("it is not text in any known encoding")
    return data.decode(found["encoding"])


def encode(text: str) -> tuple[Tensor, Tensor]:
    """The characters (L,) without white space, numbered from 0, and whether a space follows."""
    lines = (tuple(line.split()) for line in unicodedata.normalize("NFC", text).splitlines())
    # A repeated line counts once, or it could be both trained on and held out.
    words = [word for line in dict.fromkeys(lines) for word in line]
    codes = torch.tensor([ord(character) for word in words for character in word])
    if len(codes) < FEWEST:
        raise ValueError(
            f"it has {len(codes):,} characters without spaces and repeated lines, "
            f"but needs {FEWEST:,}"
        )
    spaces = torch.zeros(len(codes), dtype=torch.bool)
    spaces[torch.tensor([len(word) for word in words]).cumsum(0) - 1] = True
    return codes.unique(return_inverse=True)[1], spaces


class Tagger(nn.Module):
    def __init__(self, alphabet: int, gate: str) -> None:
        super().__init__()
        self.embedding = nn.Embedding(alphabet, WIDTH)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(WIDTH, WIDTH, kernel_size=3, padding=1) for _ in range(LAYERS)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, 1)
        self.gate = GATES[gate]()  # Last, so that the other weights start alike in every model.

    def forward(self, characters: Tensor) -> Tensor:
        """For characters (N, L), the logits (N, L) that a space follows each."""
        x, memory = self.embedding(characters), None
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = norm(x + convolution(x.mT).mT.relu())
            if self.gate is not None:
                memory = self.gate(x, memory)
                x = x + memory
        return self.head(x).squeeze(2)


def batch_loss(
    characters: Tensor, spaces: Tensor, model: nn.Module, data: torch.Generator
) -> Tensor:
    starts = torch.randint(len(characters) - PIECE + 1, (BATCH, 1), generator=data)
    positions = starts + torch.arange(PIECE)
    return binary_cross_entropy_with_logits(model(characters[positions]), spaces[positions].float())


def f1(found: Tensor, spaces: Tensor) -> float:
    return (2 * (found & spaces).sum() / (found.sum() + spaces.sum())).item()


@torch.no_grad()
def tag(model: nn.Module, characters: Tensor, piece: int) -> Tensor:
    return torch.cat([model(part[None])[0] > 0 for part in characters.split(piece)])


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, steps=1200)
    parser.add_argument("text", type=Path, nargs="?", help="default: Python's own help topics")
    args = parser.parse_args(argv)
    try:
        characters, spaces = encode(read(args.text) if args.text else "\n".join(topics.values()))
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot use {str(args.text)!r}: {error}.")
    cut = len(characters) - len(characters) // 10
    print(f"{cut:,} characters to train on, {len(characters) - cut:,} held out")

    rows = []
    loss = partial(batch_loss, characters[:cut], spaces[:cut])
    for name in GATES:
        torch.manual_seed(args.seed)
        model = Tagger(int(characters.max()) + 1, name)
        _, training = train(name, model, loss, steps=args.steps, rate=5e-3, seed=args.seed)
        short = f1(tag(model, characters[cut:], PIECE), spaces[cut:])
        start = time.perf_counter()
        found = tag(model, characters[cut:], LONG_PIECE)
        tagging = time.perf_counter() - start
        size = sum(parameter.numel() for parameter in model.parameters())
        scores = f"{short:.1%}", f"{f1(found, spaces[cut:]):.1%}"
        rows.append([name, f"{size:,}", *scores, f"{training:.0f} s", f"{tagging * 1000:.0f} ms"])
    print_table(["Gate", "Weights", "F1", "F1, long", "Training", "Tagging, long"], rows)


if __name__ == "__main__":
    main()
