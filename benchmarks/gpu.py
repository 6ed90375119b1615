"""Forward plus backward time of the Triton kernels, against the portable back end and peers."""

import argparse
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import elu, logsigmoid, scaled_dot_product_attention
from torch.utils.benchmark import Compare, Timer

from fast_transformers import use_backend
from fast_transformers.functional import delta_attention, linear_attention, softmax_attention

BEHIND, AHEAD = 128, 127  # local_context=256
Attention = Callable[..., Tensor]


class Work(NamedTuple):
    name: str
    shape: tuple[int, int, int, int]  # N, L, H, E


WORKS = [
    Work("causal-linear", (2, 16384, 16, 128)),
    Work("gated-linear", (2, 16384, 16, 128)),
    Work("delta", (2, 16384, 16, 128)),
    Work("causal-linear", (8, 2048, 8, 64)),
    Work("causal-linear", (1, 65536, 1, 128)),
    Work("local", (2, 16384, 16, 128)),
    Work("causal softmax", (8, 2048, 8, 64)),
]

OURS: dict[str, Attention] = {
    "causal-linear": partial(linear_attention, causal=True),
    "gated-linear": lambda q, k, v, g: linear_attention(
        q, k, v, log_decay=g, causal=True, feature_map=None, normalize=False
    ),
    "delta": lambda q, k, v, g, beta: delta_attention(
        q, k, v, beta, log_decay=g, normalize_qk=True
    ),
    "local": partial(softmax_attention, window=(BEHIND, AHEAD)),
    "causal softmax": partial(softmax_attention, causal=True),
}


def fla(module: str, kernel: str, *inputs: Tensor, **options: object) -> Tensor:
    return getattr(importlib.import_module(f"fla.ops.{module}"), kernel)(*inputs, **options)[0]


FLA: dict[str, Attention] = {
    "causal-linear": lambda q, k, v: fla(
        "linear_attn", "chunk_linear_attn", elu(q) + 1, elu(k) + 1, v, scale=1.0, normalize=True
    ),
    "gated-linear": lambda q, k, v, g: fla("gla", "chunk_gla", q, k, v, g=g, scale=1.0),
    "delta": lambda q, k, v, g, beta: fla(
        "gated_delta_rule", "chunk_gated_delta_rule", q, k, v,
        g=g, beta=beta, use_qk_l2norm_in_kernel=True,
    ),
}  # fmt: skip


def heads_first(attention: Attention) -> Attention:
    return lambda *inputs: attention(*(x.transpose(1, 2) for x in inputs[:3])).transpose(1, 2)


def in_window(sample: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (j >= i - BEHIND) & (j <= i + AHEAD)


def contenders(work: Work, device: torch.device) -> Iterator[tuple[str, Attention]]:
    for backend in "triton", "portable":
        yield backend, use_backend(backend)(OURS[work.name])
    yield "causal SDPA", heads_first(partial(scaled_dot_product_attention, is_causal=True))
    if work.name in FLA:
        yield "fla-core", FLA[work.name]
    if work.name == "local":
        length = work.shape[1]
        blocks = create_block_mask(in_window, None, None, length, length, device=device)
        yield (
            "FlexAttention",
            heads_first(partial(torch.compile(flex_attention), block_mask=blocks)),
        )


def random_inputs(work: Work, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """q, k and v, then the log-decay and beta if the work has them."""
    normal = partial(torch.randn, device=device)
    inputs = [normal(work.shape, dtype=dtype) for _ in range(3)]
    if work.name == "gated-linear":
        inputs.append(logsigmoid(normal(work.shape, dtype=dtype)) / 16)
    if work.name == "delta":
        inputs += [
            logsigmoid(normal(work.shape[:3])),
            normal(work.shape[:3], dtype=dtype).sigmoid(),
        ]
    return [x.requires_grad_() for x in inputs]


def train(attention: Attention, inputs: list[Tensor], cotangent: Tensor) -> None:
    torch.autograd.grad(attention(*inputs), inputs, cotangent, allow_unused=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true", help="skip what takes long to compile")
    parser.add_argument(
        "--dry-run", action="store_true", help="tiny, on the CPU; needs TRITON_INTERPRET=1"
    )
    options = parser.parse_args(arguments)
    device = torch.device("cpu" if options.dry_run else "cuda")
    dtype = torch.float32 if options.dry_run else torch.bfloat16
    hardware = "Dry run" if options.dry_run else torch.cuda.get_device_name()
    title = f"{hardware}, torch {torch.__version__}, {dtype}, forward + backward, (N, L, H, E)"

    # Shrunk to one shape, a dry run needs each name once.
    tiny = dict.fromkeys(Work(work.name, (1, 4, 1, 16)) for work in WORKS)
    measurements = []
    for work in tiny if options.dry_run else WORKS:
        row = f"{work.name} {work.shape}"
        inputs = random_inputs(work, device, dtype)
        for name, attention in contenders(work, device):
            if options.no_peers and name in ("fla-core", "FlexAttention"):
                continue
            step = partial(train, attention, inputs, torch.randn_like(inputs[2]))
            try:
                step()  # Compiles.
            except Exception as error:  # A peer may be missing, or not support this machine.
                if name == "triton":
                    raise
                print(f"{name} did not run {row}: {error!r:.200}", flush=True)
                continue
            timer = Timer(
                "step()", globals={"step": step}, label=title, sub_label=row, description=name
            )
            measurements.append(
                timer.blocked_autorange(min_run_time=1e-9 if options.dry_run else 0.5)
            )
            print(f"{row}, {name}: {measurements[-1].median * 1e3:.3f} ms", flush=True)
    Compare(measurements).print()


if __name__ == "__main__":
    main()
