"""`fast-transformers demo`: train in parallel, then generate token by token."""

import math
import time
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ._machine import backend_on, find_device
from ._model import BYTES, ByteModel
from ._terminal import Failure, one_line, printable, progress_bar
from ._text import python_manual, read_text


def run(text: Path | None, attention: str, length: int, steps: int, seed: int, device: str) -> None:
    where = find_device(device)
    name = "Python's manual" if text is None else str(text)
    data = python_manual() if text is None else read_text(text)
    tokens = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(where)
    cut = len(tokens) - min(len(tokens) // 10, 2**16)
    training, held_out = tokens[:cut], tokens[cut:]
    if cut <= length or len(held_out) < 2:
        raise Failure(f"{name} is too short: {len(data)} bytes, for a --length of {length}")
    torch.manual_seed(seed)
    model = ByteModel(attention).to(where)
    print(f"backend: {backend_on(where)}")
    print(f"text: {one_line(name)}, {len(data):,} bytes")
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3, betas=(0.9, 0.95), fused=True)
    start = time.perf_counter()
    with progress_bar() as bar:
        for step in bar.track(range(steps), description="training"):
            optimizer.param_groups[0]["lr"] = 4e-3 * min((step + 1) / 20, 1 - step / steps)
            first = int(torch.randint(cut - length, ()))
            optimizer.zero_grad()
            _loss(model, training[first : first + length + 1]).mean().backward()
            optimizer.step()
    print(f"training: {steps * length / (time.perf_counter() - start):,.0f} tokens per second")
    with torch.no_grad():
        starts = range(0, len(held_out) - 1, length)
        nats = torch.cat([_loss(model, held_out[i : i + length + 1]) for i in starts]).mean()
    counts = training.bincount(minlength=BYTES) + 1
    unigram = -(counts / counts.sum()).log2()[held_out[1:].long()].mean()
    print(f"held-out bits per byte: {nats / math.log(2):.3f} (unigram baseline: {unigram:.3f})")
    drawn = islice(model.generate(held_out[None, :64].long(), 0.7), 400)
    print(f"sample:\n{printable(bytes(int(byte) for byte, _ in drawn))}")


def _loss(model: ByteModel, window: Tensor) -> Tensor:
    window = window.long()
    return cross_entropy(model(window[None, :-1])[0], window[1:], reduction="none")
