"""Train a hybrid language model on sequences that are split across processes.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sequence_parallel.py

The losses do not depend on the number of processes.
"""

import argparse
import gc

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, its default arguments would keep the group alive.
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from fast_transformers.builders import TransformerEncoderBuilder
from fast_transformers.distributed import sequence_parallel
from fast_transformers.masking import TriangularCausalMask

VOCABULARY, WIDTH, HEADS = 32, 64, 4


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.encoder = TransformerEncoderBuilder.from_kwargs(
            attention_type=["delta", "local", "full"],
            n_layers=3,
            n_heads=HEADS,
            query_dimensions=WIDTH // HEADS,
            value_dimensions=WIDTH // HEADS,
            feed_forward_dimensions=2 * WIDTH,
            local_context=32,
            rotary=True,
            dropout=0,
            attention_dropout=0,
        ).get()
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        causal = TriangularCausalMask(tokens.shape[1])
        return self.head(self.encoder(self.embedding(tokens), causal))


def train(length: int, steps: int) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)  # Every rank draws the same sequences, and keeps its own piece.
    model = DistributedDataParallel(sequence_parallel(LanguageModel()))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for step in range(steps):
        # Counting in steps of 1, 2 or 3: the next token follows from the last two.
        text = torch.randint(1, 4, (2, 1)) * torch.arange(length + 1) % VOCABULARY
        tokens, targets = (x.tensor_split(ranks, 1)[rank] for x in (text[:, :-1], text[:, 1:]))
        total = cross_entropy(model(tokens).flatten(0, 1), targets.flatten(), reduction="sum")
        share = total / text[:, 1:].numel()
        optimizer.zero_grad()
        (share * ranks).backward()  # DDP averages gradients, and the shares must add up.
        optimizer.step()

        loss = share.detach()
        dist.all_reduce(loss)
        if rank == 0:
            print(f"step {step:3}  loss {loss:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=1024, help="tokens over all processes")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    if args.length < 1:
        parser.error(f"--length is {args.length}, but must be at least 1")
    if not dist.is_torchelastic_launched():
        parser.error("start this with torchrun, as the top of the file shows")

    dist.init_process_group("gloo")
    train(args.length, args.steps)
    # Gloo's threads end with the last reference to the group, and DDP holds one. A thread that
    # still frees a tensor while Python exits would abort the process.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
