"""What the rows of the benchmark are made of. A side sets up and returns its work.

The original has our import name, so one function serves both libraries, each in its own process.
With `exact`, a row that is random takes settings under which all sides must agree.
"""

import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

Work = Callable[[], list[Tensor]]
Side = Callable[..., Work]
L, H, E = 4096, 8, 64
ORIGINAL = "the original"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: The variable that holds the path of xquad.en.json. The rows that need it are left out without.
XQUAD = "XQUAD"


def xquad() -> list[dict[str, Any]]:
    """Its 240 paragraphs, each with a `context` and its `qas`."""
    articles = json.loads(Path(os.environ[XQUAD]).read_bytes())["data"]
    return [paragraph for article in articles for paragraph in article["paragraphs"]]


def random(*shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def work_of(function: Callable[..., Tensor], inputs: list[Tensor], train: bool = False) -> Work:
    """The output; or in training the gradients, for an output shaped like the first input."""
    if not train:
        return torch.no_grad()(lambda: [function(*inputs)])
    inputs, gradient = [x.requires_grad_() for x in inputs], inputs[0].detach().flip(1)
    return lambda: list(torch.autograd.grad(function(*inputs), inputs, gradient))


def agree(name: str, ours: Sequence[Any], theirs: Sequence[Any]) -> None:
    """Ends the benchmark unless both sides computed the same tensors or arrays."""
    tolerance = 2e-2 if "bfloat16" in name else 1e-3
    for got, expected in zip(ours, theirs, strict=True):
        error = abs(got - expected).max() / abs(expected).max()
        if not error <= tolerance:
            raise SystemExit(f"{name}: the results differ by {error:.2g} of their largest value.")


def qkv_inputs(length: int = L, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [x.to(dtype) for x in random(*3 * [(1, length, H, E)])]


def module(
    name: str,
    *options: int,
    exact: bool,
    causal: bool = False,
    train: bool = False,
    dropout: float = 0.0,
    dtype: torch.dtype = torch.float32,
    exact_length: int = L,
    **exact_options: int,
) -> Work:
    """An inner attention of whichever library this process imports."""
    masking = import_module("fast_transformers.masking")
    softmax = {} if "Linear" in name else {"attention_dropout": 0.0 if exact else dropout}
    kind = getattr(import_module("fast_transformers.attention"), name)
    attention = kind(*options, **softmax, **(exact_options if exact else {}))
    length = exact_length if exact else L
    mask = masking.TriangularCausalMask(length) if causal else masking.FullMask(length)
    real = masking.LengthMask(torch.tensor([length]))
    return work_of(lambda *qkv: attention(*qkv, mask, real, real), qkv_inputs(length, dtype), train)


def sdpa(
    *,
    exact: bool,
    causal: bool = False,
    train: bool = False,
    dropout: float = 0.0,
    dtype: torch.dtype = torch.float32,
) -> Work:
    """On contiguous (N,H,L,E) tensors, which it likes best."""
    attend = partial(
        scaled_dot_product_attention, is_causal=causal, dropout_p=0.0 if exact else dropout
    )
    return work_of(heads_first(attend), stored_heads_first(qkv_inputs(dtype=dtype)), train)


def stored_heads_first(tensors: list[Tensor]) -> list[Tensor]:
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]


def heads_first(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *qkv: attend(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


def built(builder: str, kind: str, layers: int, width: int, **options: Any) -> Any:
    sizes = {"query_dimensions": width, "value_dimensions": width, "feed_forward_dimensions": 1024}
    factory = getattr(import_module("fast_transformers.builders"), builder)
    return factory.from_kwargs(
        attention_type=kind, n_layers=layers, n_heads=H, **sizes | options
    ).get()


def seeded(model: Any) -> Any:
    """Makes the weights depend on their names alone, and so equal in both libraries."""
    weights = [x for _, x in sorted(model.state_dict().items())]
    for x, values in zip(weights, random(*(x.shape for x in weights)), strict=True):
        x.copy_(values * x.shape[1] ** -0.5 if x.dim() == 2 else x.eq(1) + values * 0.1)
    return model.eval()


def torch_model() -> nn.Module:
    layer = nn.TransformerEncoderLayer(H * E, H, 1024, batch_first=True)
    return seeded(nn.TransformerEncoder(layer, 4, nn.LayerNorm(H * E)))


def encoder(kind: str, *, exact: bool) -> Work:
    model = seeded(built("TransformerEncoderBuilder", kind, 4, E))
    if kind == "full":
        mapper = import_module("fast_transformers.weight_mapper").PytorchMapper()
        model.load_state_dict(mapper.map(torch_model().state_dict()))
    return work_of(model, random((4, 1000, H * E)))


def torch_encoder(*, exact: bool) -> Work:
    return work_of(torch_model(), random((4, 1000, H * E)))


def steps(kind: str, batch: int, length: int = 784, prefill: bool = False, *, exact: bool) -> Work:
    model = seeded(built("RecurrentEncoderBuilder", kind, 8, 32))

    def generate(x: Tensor) -> Tensor:
        state = None
        for token in x.unbind(1):
            y, state = model(token, state=state)
        return y

    function = (lambda x: model.prefill(x)[0][:, -1]) if prefill else generate
    return work_of(function, random((batch, 100 if exact else length, H * 32)))


class Row(NamedTuple):
    name: str
    ours: Side
    peers: dict[str, Side]
    operations: float = 0  # The multiplications and additions that its formula needs.
    same_result: bool = True  # False where the peer is a limit, such as reading the weights.
    every_peer: bool = False  # A line for each, and not only for the fastest.
    quality: Callable[[Sequence[Any]], str] | None = None  # Judges a side's `exact` results.


def shared(name: str, side: Side, operations: float = 0) -> Row:
    return Row(name, side, {ORIGINAL: side}, operations)
