"""`fast-transformers demo`: train in parallel, then generate token by token."""

import math
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ..backends import use_backend
from ..builders import TransformerEncoderBuilder
from ..models import LanguageModel
from ._arguments import DEMO_STEPS
from ._machine import backend_on, find_device
from ._terminal import Failure, harmless, progress_bar
from ._text import python_manual, read_text
from ._tokenizer import BYTES

# Within a minute's arithmetic, a small model taking many steps learns the most.
_WIDTH, _HEADS = 64, 2
_TOKENS_PER_STEP = 2048  # A shorter context is made up for by a larger batch.
_LEARNING_RATE, _WARM_UP_STEPS = 1e-2, 20
_MOST_PASSES = 12  # After more, the model learns a short text by heart.
_LEAST_HELD_OUT, _MOST_HELD_OUT = 64, 2**16
_SAMPLE_BYTES, _TEMPERATURE = 400, 0.6


def run(
    text: Path | None,
    encoding: str | None,
    attention: str,
    length: int,
    steps: int | None,
    seed: int,
    device: str,
) -> None:
    where = find_device(device)
    backend = backend_on(where)
    name = "Python's manual" if text is None else str(text)
    data, encoding = (python_manual(), "utf-8") if text is None else read_text(text, encoding)
    training, held_out = (part.to(where) for part in split(data, length, name))
    steps = steps or min(DEMO_STEPS, math.ceil(_MOST_PASSES * len(training) / _TOKENS_PER_STEP))
    torch.manual_seed(seed)
    model = byte_model(attention).to(where)
    parameters = sum(p.numel() for p in model.parameters())
    print(f"backend: {backend}")
    print(f"text: {harmless(name)}, read as {encoding}")
    print(f"bytes: {len(training):,} to train on, {len(held_out):,} held out")
    print(
        f"model: gated-deltanet, then {attention} attention, context {length:,}, "
        f"{parameters:,} parameters"
    )

    # Once asked for, the kernels cannot fall back unseen, so the first line is true.
    chosen = use_backend("native") if backend.startswith("native") else nullcontext()
    try:
        with chosen:
            trained = train(model, training, length, steps)
            print(f"training: {steps:,} steps")
            bits = bits_per_byte(model.eval(), held_out, length)
            baseline = unigram_bits_per_byte(training, held_out)
            print(f"held-out bits per byte: {bits:.3f} (unigram baseline: {baseline:.3f})")
            sample, generated = continuation(model, held_out[-length:])
    except (MemoryError, RuntimeError) as error:
        raise Failure(f"{error}; if memory ran out, try a --length below {length}") from error
    shown = harmless(sample.decode(errors="backslashreplace"), kept="\n\t")
    print(f"sample, one token at a time:\n\n{shown}\n")
    print(
        f"trained at {trained:,.0f} tokens per second, "
        f"generated at {generated:,.0f} tokens per second"
    )


def byte_model(attention: str) -> LanguageModel:
    """Two layers. The convolution and the decay of the first give word order to the second.

    Linear attention averages over its whole context, and would need far longer to single out the
    previous byte by itself.
    """
    builder = TransformerEncoderBuilder.from_kwargs(
        attention_type=["gated-deltanet", attention],
        n_layers=2,
        n_heads=_HEADS,
        query_dimensions=_WIDTH // _HEADS,
        value_dimensions=_WIDTH // _HEADS,
        feed_forward_dimensions=3 * _WIDTH,
        activation="swiglu",
        norm_first=True,
        dropout=0.0,
        attention_dropout=0.0,
        local_context=256,
    )
    return LanguageModel(BYTES, builder.get())


def continuation(model: LanguageModel, prompt: Tensor) -> tuple[bytes, float]:
    """A sample, and its tokens per second once the prompt has been read."""
    steps = model.stream(prompt[None], _SAMPLE_BYTES, _TEMPERATURE)
    first, start = next(steps), time.perf_counter()
    sample = bytes(byte for (byte,) in (first, *steps) if byte is not None)
    return sample, (len(sample) - 1) / (time.perf_counter() - start)


def split(data: bytes, length: int, name: str) -> tuple[Tensor, Tensor]:
    """The bytes to train on, and the last tenth or so to test on."""
    held_out = min(max(len(data) // 10, _LEAST_HELD_OUT), _MOST_HELD_OUT)
    if len(data) - held_out <= length:
        raise Failure(
            f"{name} is too short: it has {len(data):,} bytes, of which {held_out:,} are held "
            f"out, and the rest must exceed --length ({length})"
        )
    tokens = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    return tokens[:-held_out], tokens[-held_out:]


def train(model: nn.Module, text: Tensor, length: int, steps: int) -> float:
    """Train on random windows of the text, and give the tokens per second."""
    windows = text.unfold(0, length + 1, 1)
    batch = _batch_size(length)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    start = time.perf_counter()
    with progress_bar() as bar:
        task = bar.add_task("training", total=steps)
        for step in range(steps):
            rate = min((step + 1) / _WARM_UP_STEPS, 1, 1.5 * (1 - step / steps))
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * rate
            optimizer.zero_grad()
            bits = _bits(model, windows[torch.randint(len(windows), (batch,))]).mean()
            bits.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            status = f"training, {bits.item():.2f} bits per byte"
            bar.update(task, advance=1, description=status, refresh=step % 5 == 0)
    return steps * batch * length / (time.perf_counter() - start)


@torch.no_grad()
def bits_per_byte(model: nn.Module, text: Tensor, length: int) -> float:
    """The mean cost of every byte but the first, read in windows of `length`."""
    length = min(length, len(text) - 1)
    whole = text.unfold(0, length + 1, length)
    batches = list(whole.split(_batch_size(length)))
    if len(rest := text[len(whole) * length :]) > 1:
        batches.append(rest[None])
    return float(torch.cat([_bits(model, batch) for batch in batches]).mean())


def unigram_bits_per_byte(training: Tensor, held_out: Tensor) -> float:
    """The same for a model that knows only how common each byte is, with add-one smoothing."""
    counts = training.cpu().bincount(minlength=BYTES) + 1
    return float((counts.sum() / counts).log2()[held_out[1:].cpu().long()].mean())


def _batch_size(length: int) -> int:
    return max(_TOKENS_PER_STEP // length, 1)


def _bits(model: nn.Module, windows: Tensor) -> Tensor:
    """Windows (N, L + 1) give the cost of each byte after their first: (N · L,)."""
    windows = windows.long()
    logits = model(windows[:, :-1]).flatten(0, 1)
    return cross_entropy(logits, windows[:, 1:].flatten(), reduction="none") / math.log(2)
