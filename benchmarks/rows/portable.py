"""The portable back end on a CPU, which shares its code with the default path on a GPU."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from works import L, Row, Work, qkv_inputs, work_of


def portable(kind: str, train: bool, backend: str, length: int = L, *, exact: bool) -> Work:
    from fast_transformers import use_backend
    from fast_transformers.functional import delta_attention, linear_attention

    packed = torch.tensor([*range(0, length, 100), length])

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with use_backend(backend):
            if kind == "packed":
                return linear_attention(q, k, v, causal=True, cu_seqlens=packed)
            if kind == "gated":
                return linear_attention(q, k, v, causal=True, log_decay=logsigmoid(k + 3))
            beta, log_decay = v[..., 0].sigmoid(), logsigmoid(v[..., 1] + 3)
            return delta_attention(q, k, v, beta, log_decay=log_decay, normalize_qk=True)

    return work_of(attend, qkv_inputs(length), train)


def _row(name: str, kind: str, train: bool) -> Row:
    side = partial(portable, kind, train)
    return Row(name, partial(side, "portable"), {"ours, native": partial(side, "native")})


ROWS = [
    _row("portable packed linear", "packed", train=False),
    _row("portable gated linear", "gated", train=False),
    _row("portable delta rule, training", "delta", train=True),
]
