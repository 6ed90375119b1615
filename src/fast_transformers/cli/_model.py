"""The demo's language model: bytes in, a distribution over the next byte out."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..builders import TransformerEncoderBuilder
from ..masking import TriangularCausalMask
from ..utils import to_recurrent

BYTES = 256
# Within a minute's arithmetic, a small model taking many steps learns the most.
WIDTH, HEADS, LAYERS = 64, 2, 2
RECENT, BYTE_WIDTH = 6, 24


class ByteModel(nn.Module):
    """A causal transformer whose input at each position is made from the last RECENT bytes.

    That gives it word order without a position code. Linear attention averages over its whole
    context, and would need far longer to single out the previous byte by itself.
    """

    def __init__(self, attention: str) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, BYTE_WIDTH)
        self.merge = nn.Linear(RECENT * BYTE_WIDTH, WIDTH)
        self.encoder = TransformerEncoderBuilder.from_kwargs(
            attention_type=attention,
            n_layers=LAYERS,
            n_heads=HEADS,
            query_dimensions=WIDTH // HEADS,
            value_dimensions=WIDTH // HEADS,
            feed_forward_dimensions=3 * WIDTH,
            activation="swiglu",
            norm_first=True,
            dropout=0.0,
            attention_dropout=0.0,
            local_context=256,
        ).get()
        self.head = nn.Linear(WIDTH, BYTES)

    def embed(self, text: Tensor) -> Tensor:
        """Bytes (N, L) give (N, L, WIDTH)."""
        recent = nn.functional.pad(text, (RECENT - 1, 0)).unfold(1, RECENT, 1)
        merged: Tensor = self.merge(self.embedding(recent).flatten(2))
        return merged

    def forward(self, text: Tensor) -> Tensor:
        """Bytes (N, L) give the logits (N, L, BYTES) of the byte after each."""
        causal = TriangularCausalMask(text.shape[1], device=text.device)
        logits: Tensor = self.head(self.encoder(self.embed(text), causal))
        return logits

    @torch.no_grad()
    def generate(self, prompt: Tensor, temperature: float) -> Iterator[tuple[Tensor, Tensor]]:
        """Continue prompts (N, L) without end: each byte (N, 1), and its logits (N, BYTES)."""
        twin = to_recurrent(self.encoder)
        outputs, state = twin.prefill(self.embed(prompt))
        output, recent = outputs[:, -1], prompt
        while True:
            logits = self.head(output)
            byte = torch.multinomial((logits / temperature).softmax(-1), 1)
            yield byte, logits
            recent = torch.cat([recent, byte], 1)[:, -RECENT:]
            output, state = twin(self.embed(recent)[:, -1], state)
