"""The rows of the benchmark. Each side of a row is a function that sets up and returns its work.

The original has our import name, so one function serves both libraries, each in its own process.
With `exact`, a row that is random takes settings under which all sides must agree.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, pad, scaled_dot_product_attention

Work = Callable[[], list[Tensor]]
Side = Callable[..., Work]
L, H, E = 4096, 8, 64
ORIGINAL = "the original"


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


def _qkv(length: int = L, dtype: torch.dtype = torch.float32) -> list[Tensor]:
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
    return work_of(lambda *qkv: attention(*qkv, mask, real, real), _qkv(length, dtype), train)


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
    return work_of(heads_first(attend), stored_heads_first(_qkv(dtype=dtype)), train)


def stored_heads_first(tensors: list[Tensor]) -> list[Tensor]:
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]


def heads_first(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *qkv: attend(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


def chunked_causal_linear(q: Tensor, k: Tensor, v: Tensor, chunk: int = 64) -> Tensor:
    """Plain PyTorch on (N,H,L,·) tensors. A column of ones in v yields the normaliser."""
    size = min(chunk, q.shape[2])
    q, k, v = (
        x.unflatten(2, (-1, size)) for x in (elu(q) + 1, elu(k) + 1, pad(v, (0, 1), value=1))
    )
    writes = k.mT @ v
    y = (q @ (writes.cumsum(2) - writes) + (q @ k.mT).tril() @ v).flatten(2, 3)
    return y[..., :-1] / (y[..., -1:] + 1e-6)


def chunked(*, exact: bool, train: bool = False) -> Work:
    return work_of(heads_first(chunked_causal_linear), stored_heads_first(_qkv()), train)


def flex_local(*, exact: bool) -> Work:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    blocks = create_block_mask(
        lambda n, h, i, j: (j >= i - 64) & (j < i + 64), None, None, L, L, device="cpu"
    )
    attend = partial(torch.compile(flex_attention), block_mask=blocks)
    return work_of(heads_first(attend), stored_heads_first(_qkv()))


def _built(builder: str, kind: str, layers: int, width: int) -> Any:
    sizes = {"query_dimensions": width, "value_dimensions": width, "feed_forward_dimensions": 1024}
    factory = getattr(import_module("fast_transformers.builders"), builder)
    return factory.from_kwargs(attention_type=kind, n_layers=layers, n_heads=H, **sizes).get()


def _seeded(model: Any) -> Any:
    """Makes the weights depend on their names alone, and so equal in both libraries."""
    weights = [x for _, x in sorted(model.state_dict().items())]
    for x, values in zip(weights, random(*(x.shape for x in weights)), strict=True):
        x.copy_(values * x.shape[1] ** -0.5 if x.dim() == 2 else x.eq(1) + values * 0.1)
    return model.eval()


def _torch_encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(H * E, H, 1024, batch_first=True)
    return _seeded(nn.TransformerEncoder(layer, 4, nn.LayerNorm(H * E)))


def encoder(kind: str, *, exact: bool) -> Work:
    model = _seeded(_built("TransformerEncoderBuilder", kind, 4, E))
    if kind == "full":
        mapper = import_module("fast_transformers.weight_mapper").PytorchMapper()
        model.load_state_dict(mapper.map(_torch_encoder().state_dict()))
    return work_of(model, random((4, 1000, H * E)))


def torch_encoder(*, exact: bool) -> Work:
    return work_of(_torch_encoder(), random((4, 1000, H * E)))


def steps(kind: str, batch: int, length: int = 784, prefill: bool = False, *, exact: bool) -> Work:
    model = _seeded(_built("RecurrentEncoderBuilder", kind, 8, 32))

    def generate(x: Tensor) -> Tensor:
        state = None
        for token in x.unbind(1):
            y, state = model(token, state=state)
        return y

    function = (lambda x: model.prefill(x)[0][:, -1]) if prefill else generate
    return work_of(function, random((batch, 100 if exact else length, H * 32)))


def _our_delta(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Any:
    attend = import_module("fast_transformers.functional").delta_attention
    return attend(q, k, v, beta, log_decay=decay, normalize_qk=True)


def _transformers_delta(*inputs: Tensor) -> Any:
    qwen = import_module("transformers.models.qwen3_next.modeling_qwen3_next")
    return qwen.torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0]


def delta(attend: Callable[..., Tensor], *, exact: bool, train: bool = False) -> Work:
    *qkv, decay, beta = random(*3 * [(1, 1024, 16, 128)], *2 * [(1, 1024, 16)])
    return work_of(attend, [*qkv, -0.2 * decay.sigmoid(), beta.sigmoid()], train)


def decayed(*shape: int, exact: bool) -> Work:
    """Causal-linear with a log_decay of this shape, if there is one. A zero must change nothing."""
    attend = import_module("fast_transformers.functional").linear_attention
    decay = random(shape)[0].sigmoid() * (0.0 if exact else -0.2) if shape else None
    return work_of(partial(attend, causal=True, log_decay=decay), _qkv())


class Row(NamedTuple):
    name: str
    ours: Side
    peers: dict[str, Side]
    operations: float = 0  # The multiplications and additions that its formula needs.


def _shared(name: str, side: Side, operations: float = 0) -> Row:
    return Row(name, side, {ORIGINAL: side}, operations)


def _full(name: str, operations: float, **options: Any) -> Row:
    ours = partial(module, "FullAttention", **options)
    return Row(name, ours, {"SDPA": partial(sdpa, **options)}, operations)


_LINEAR, _FULL, _LOCAL = (4 * L * H * E * keys for keys in (E, L, 128))
_DENSE = 4 * 4000 * 2 * (4 * 512 * 512 + 2 * 512 * 1024)
_TRAIN = 3.5  # A softmax's backward pass is five products to the forward's two.
_causal_linear = partial(module, "CausalLinearAttention", E, causal=True)
_local = partial(module, "LocalAttention", 128)

ROWS = [
    Row(
        "causal-linear",
        _causal_linear,
        {ORIGINAL: _causal_linear, "chunked PyTorch": chunked},
        _LINEAR,
    ),
    Row(
        "causal-linear, train",
        partial(_causal_linear, train=True),
        {
            ORIGINAL: partial(_causal_linear, train=True),
            "chunked PyTorch": partial(chunked, train=True),
        },
        3 * _LINEAR,
    ),
    _shared("linear", partial(module, "LinearAttention", E), _LINEAR),
    _full("full", _FULL),
    _full("full causal", _FULL / 2, causal=True),
    _full("full causal, train", _TRAIN * _FULL / 2, causal=True, train=True),
    _full("the same, dropout 0.1", _TRAIN * _FULL / 2, causal=True, train=True, dropout=0.1),
    _full("full, bfloat16", _FULL, dtype=torch.bfloat16),
    Row("local, context 128", _local, {"FlexAttention": flex_local}, _LOCAL),
    _shared("local, train", partial(_local, train=True), _TRAIN * _LOCAL),
    _shared(
        "improved-clustered, 100",
        partial(module, "ImprovedClusteredAttention", 100, exact_length=128, topk=128),
    ),
    _shared(
        "exact-topk, 32", partial(module, "ExactTopKAttention", 32, exact_length=256), _FULL / 2
    ),
    _shared("reformer", partial(module, "ReformerAttention", exact_length=32)),
    _shared("linear encoder", partial(encoder, "linear"), _DENSE + 4 * 4 * 4000 * H * E * E),
    Row(
        "full encoder",
        partial(encoder, "full"),
        {"nn.TransformerEncoder": torch_encoder},
        _DENSE + 4 * 4 * 4000 * H * E * 1000,
    ),
    _shared("784 linear steps", partial(steps, "linear", 1)),
    _shared("784 full steps, batch 16", partial(steps, "full", 16)),
    Row("delta", partial(delta, _our_delta), {"transformers": partial(delta, _transformers_delta)}),
    Row(
        "delta, train",
        partial(delta, _our_delta, train=True),
        {"transformers": partial(delta, _transformers_delta, train=True)},
    ),
    Row("decay per head", partial(decayed, 1, L, H), {"ours, no decay": decayed}, _LINEAR),
    Row("gate per channel", partial(decayed, 1, L, H, E), {"ours, no decay": decayed}, _LINEAR),
    Row(
        "prefill of 2,048",
        partial(steps, "linear", 1, 2048, True),
        {"ours, stepping": partial(steps, "linear", 1, 2048)},
    ),
]
