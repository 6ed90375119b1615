"""Small modules of transformers, each as one or two passes over memory.

They serve where a model has no counterpart, as under an adapter. Each is known by its exact class.
"""

import inspect
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import activations

from ..._layers.dense import dropout_rate
from ..._layers.quantized import QuantizedLinear
from ..._support.copies import as_it_is, own_copy
from ..._support.plain import is_plain, is_shipped_function, is_torch_function
from ..._support.torch_internals.backward import batched
from ..._support.torch_internals.tensors import recorded, unobserved
from ...backends import native
from ...functional import dense
from ..padding import Followed, rowwise
from ..routes.adapters import is_lora
from ..routes.limits import obstacle
from ..routes.route import Route
from ..routes.torch_layers import is_bare
from ..routes.watch import Unwatched

_LENT = "its weights are lent, as by functional_call"


def _kernel_name(activation: Any) -> str | None:
    """What the kernels call one of transformers' activations."""
    if is_plain(activation, activations.GELUActivation):
        name = "gelu" if activation.act is functional.gelu else None
    elif is_plain(activation, activations.SiLUActivation) or is_plain(activation, nn.SiLU):
        name = "silu"
    else:
        name = "relu" if is_plain(activation, nn.ReLU) else None
    return name if name and is_torch_function(name) else None


def _project(linear: Any, x: Tensor, activation: str = "none") -> Tensor:
    if type(linear) is QuantizedLinear:
        return linear.project(x, activation)
    return dense.short_linear(x, linear.weight, linear.bias, activation)


def _gated(gate: Tensor, value: Tensor) -> Tensor:
    return gate * value if recorded(gate, value) else gate.mul_(value)


class Block(Unwatched):
    """`fused` does the work of the module and its `parts`, if nobody could see the difference."""

    label = "fused block"
    parts: tuple[tuple[str, type[nn.Module]], ...] = ()
    activation: str | None = None  # The name of that child.

    def compute(self, /, *args: Any, **kwargs: Any) -> Any:
        children = self.module._modules
        name = _kernel_name(children.get(self.activation)) if self.activation else "none"
        is_hidden = name and all(is_bare(children.get(part), kind) for part, kind in self.parts)
        reason = obstacle(*args) if args and not kwargs else "it is called with keywords"
        if self.declines(reason or (None if is_hidden else "a part is hooked, wrapped or unknown")):
            return self.stock(*args, **kwargs)
        if not any(isinstance(x, Followed) for x in args):
            return self.counted(self.fused, self.module, name, *args)
        weights = list(self.module.parameters())
        if self.declines(None if all(isinstance(x, nn.Parameter) for x in weights) else _LENT):
            return self.stock(*args)
        draws = any(dropout_rate(children[part]) for part, kind in self.parts if kind is nn.Dropout)
        # It may run again for the padding, when the module has long been changed.
        fused = partial(self.fused, as_it_is(self.module), name)
        return self.counted(rowwise, fused, args, weights, draws)

    def absorbed(self) -> list[nn.Module]:
        return list(self.module.children())

    fused: Any


class Expansion(Block):
    parts, activation = (("dense", nn.Linear),), "intermediate_act_fn"

    def fused(self, module: Any, activation: str, x: Tensor) -> Tensor:
        return _project(module.dense, x, activation)


class NormedSum(Block):
    parts = ("dense", nn.Linear), ("dropout", nn.Dropout), ("LayerNorm", nn.LayerNorm)

    def fused(self, module: Any, activation: str, x: Tensor, residual: Tensor) -> Tensor:
        y, norm = _project(module.dense, x), module.LayerNorm
        options = norm.normalized_shape, norm.weight, norm.bias, norm.eps
        if rate := dropout_rate(module.dropout):
            return dense.layer_norm(dense.activate(y, "none", rate, residual), *options)
        return dense.layer_norm(y, *options, residual)


class GatedNetwork(Block):
    parts = ("gate_proj", nn.Linear), ("up_proj", nn.Linear), ("down_proj", nn.Linear)
    activation = "act_fn"

    def compute(self, /, *args: Any, **kwargs: Any) -> Any:
        """With an adapter, the projections are called, and only what lies between is fused."""
        children = self.module._modules
        gate, up, down = (children.get(part) for part, _ in self.parts)
        if len(args) == 1 and not kwargs and type(x := args[0]) is Tensor:
            is_adapted = any(map(is_lora, (gate, up, down)))
            if is_adapted and (name := _kernel_name(children.get("act_fn"))) and not obstacle(x):
                return down(self.counted(dense.gated, gate(x), up(x), name))
        return super().compute(*args, **kwargs)

    def fused(self, module: Any, activation: str, x: Tensor) -> Tensor:
        parts = [module._modules[name] for name, _ in self.parts]
        if all(type(part) is nn.Linear for part in parts):
            return dense.gated_network(
                x, activation, *(y for z in parts for y in (z.weight, z.bias))
            )
        if recorded(x):
            hidden = dense.gated(_project(parts[0], x), _project(parts[1], x), activation)
        else:
            hidden = _gated(_project(module.gate_proj, x, activation), _project(module.up_proj, x))
        return _project(module.down_proj, hidden)


class JoinedGatedNetwork(Block):
    parts, activation = (("Wi", nn.Linear), ("drop", nn.Dropout), ("Wo", nn.Linear)), "act"

    def fused(self, module: Any, activation: str, x: Tensor) -> Tensor:
        if type(module.Wi) is QuantizedLinear:
            gate, value = module.Wi.project(x).chunk(2, -1)
            hidden = dense.activate(gate, activation) * value
        else:
            weights, bias = module.Wi.weight.chunk(2), module.Wi.bias
            biases = (None, None) if bias is None else bias.chunk(2)
            hidden = _gated(*map(dense.linear, (x, x), weights, biases, (activation, "none")))
        return _project(module.Wo, dense.activate(hidden, "none", dropout_rate(module.drop)))


class RootMeanSquare(Block):
    label = "norm"

    def fused(self, module: Any, activation: str, x: Tensor) -> Tensor:
        weight = module.weight
        if weight.dtype is not x.dtype or weight.shape != x.shape[-1:]:
            return type(module).forward(module, x)  # type: ignore[no-any-return]
        if x.dtype is not torch.float32 and recorded(x, weight):
            x = own_copy(x)  # Theirs keeps a copy in float32.
        return dense.short_rms_norm(x, (len(weight),), weight, module.variance_epsilon)


_BERTS = "Bert Roberta XLMRoberta Camembert Electra Ernie DebertaV2".split()
_LLAMAS = "Llama Mistral Qwen2 Qwen3 SmolLM3 Granite EuroBert".split()
_BLOCKS: dict[str, type[Block]] = {
    **{f"{x}Intermediate": Expansion for x in (*_BERTS, "MPNet")},
    **{f"{x}Output": NormedSum for x in (*_BERTS, "MPNet")},
    **{f"{x}SelfOutput": NormedSum for x in _BERTS},
    **{f"{x}MLP": GatedNetwork for x in (*_LLAMAS, "Qwen3_5", "Qwen3Next", "Olmo2")},
    **{f"{x}RMSNorm": RootMeanSquare for x in (*_LLAMAS, "Phi3", "Mamba", "Mamba2")},
    "ModernBertMLP": JoinedGatedNetwork,
}
#: The families whose `apply_rotary_pos_emb` is x · cos + (−second half, first half) · sin.
_ROTATING = "llama mistral qwen2 qwen3 smollm3 granite eurobert modernbert gemma2 gemma3".split()


def block_for(module: nn.Module) -> type[Route] | None:
    kind = type(module)
    is_theirs = kind.__module__.startswith("transformers.models.")
    return _BLOCKS.get(kind.__name__) if is_theirs and is_shipped_function(kind.forward) else None


def is_plain_rotation(function: Any) -> bool:
    scope = getattr(function, "__globals__", {})
    return scope.get("__name__", "").rpartition(".modeling_")[2] in _ROTATING and all(
        map(is_shipped_function, (function, scope.get("rotate_half")))
    )


def function_in(value: Any) -> Any:
    """The `kernels` package wraps some functions in a module, which holds them in a closure."""
    if not isinstance(value, nn.Module):
        return value
    return inspect.getclosurevars(type(value).forward).nonlocals.get("func", value)


def rotation(
    route: Route,
    theirs: Any,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    unsqueeze_dim: int = 1,
) -> Any:
    """q and k are (N, H, L, E), and cos and sin (N or 1, L, E)."""
    fits = unsqueeze_dim == 1 and type(q) is Tensor and q.dim() == k.dim() == cos.dim() + 1 == 4
    trains = (
        fits and recorded(q, k) and not recorded(cos, sin) and q.numel() >= dense.SMALLEST_TRAINED
    )
    with torch.no_grad() if trains else nullcontext():
        fits = fits and dense.suits_kernel(q, k, cos, sin)
    if fits and q.dtype is k.dtype is cos.dtype is sin.dtype and is_plain_rotation(theirs):
        batch, _, length, width = q.shape
        shapes = (batch, length, width), (1, length, width)
        if (
            width % 2 == 0
            and cos.shape == sin.shape in shapes
            and (k.shape[0], *k.shape[2:]) == shapes[0]
        ):
            call = (
                q.transpose(1, 2),
                k.transpose(1, 2),
                cos.expand(shapes[0]),
                sin.expand(shapes[0]),
            )
            turned = _Rotation.apply(*call) if trains else _turned(*call)  # type: ignore[no-untyped-call]
            return turned[0].transpose(1, 2), turned[1].transpose(1, 2)
    return theirs(q, k, cos, sin, unsqueeze_dim)


def _turned(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """q and k are (N, L, H, E), and cos and sin (N, L, E)."""
    return tuple(native.rotate([q, k], q.shape[3] // 2, tables=(cos, sin)))


class _Rotation(torch.autograd.Function):
    """The gradients are turned back."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        ctx.save_for_backward(cos, sin)
        return _turned(q, k, cos, sin)

    @staticmethod
    def backward(ctx: Any, q: Tensor, k: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        back = -sin.roll(sin.shape[2] // 2, 2)
        if unobserved(q, k) and not batched(q, k):
            return *_turned(q, k, cos, back), None, None
        cos, sin, half = cos[:, :, None], sin[:, :, None], sin.shape[2] // 2
        sin = torch.cat([-sin[..., :half], sin[..., half:]], -1)
        return *(x * cos + (x * sin).roll(half, -1) for x in (q, k)), None, None
