"""Small modules of transformers, each as one or two passes over memory.

Families copy these from one another, so a forward is known by its code, whatever its class.
"""

import inspect
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import activations
from transformers.models.bert import modeling_bert as bert
from transformers.models.llama import modeling_llama as llama
from transformers.models.modernbert import modeling_modernbert as modernbert

from ..._layers.dense import dropout_rate
from ..._layers.quantized import QuantizedLinear
from ..._support.copies import own_copy
from ..._support.names import same_code
from ..._support.plain import is_plain, is_torch_function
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
        fused = partial(self.fused, self.module, name)
        if not any(isinstance(x, Followed) for x in args):
            return self.counted(fused, *args)
        draws = any(dropout_rate(children[part]) for part, kind in self.parts if kind is nn.Dropout)
        return self.counted(rowwise, fused, args, list(self.module.parameters()), draws)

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
            hidden = dense.gated(*(_project(part, x) for part in parts[:2]), activation)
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
            return self.stock(x)  # type: ignore[no-any-return]
        if x.dtype is not torch.float32 and recorded(x, weight):
            x = own_copy(x)  # Theirs keeps a copy in float32.
        return dense.short_rms_norm(x, (len(weight),), weight, module.variance_epsilon)


#: A forward, the names that it must use if it still is what we take it for, and our route.
_BLOCKS = [
    (bert.BertIntermediate.forward, "dense intermediate_act_fn", Expansion),
    (bert.BertOutput.forward, "dense dropout LayerNorm", NormedSum),
    (llama.LlamaMLP.forward, "down_proj act_fn gate_proj up_proj", GatedNetwork),
    (modernbert.ModernBertMLP.forward, "Wi chunk Wo drop act", JoinedGatedNetwork),
    (
        llama.LlamaRMSNorm.forward,
        "dtype to torch float32 pow mean rsqrt variance_epsilon weight",
        RootMeanSquare,
    ),
]
_ROTATIONS = [
    (llama.apply_rotary_pos_emb, "unsqueeze rotate_half"),
    (modernbert.apply_rotary_pos_emb, "dtype unsqueeze float rotate_half to"),
]


def block_for(module: nn.Module) -> type[Route] | None:
    forward = type(module).forward
    return next((kind for known, names, kind in _BLOCKS if same_code(forward, known, names)), None)


def is_plain_rotation(function: Any) -> bool:
    """Whether it is x · cos + (−second half, first half) · sin."""
    halves = getattr(function, "__globals__", {}).get("rotate_half")
    return same_code(halves, llama.rotate_half, "shape torch cat") and any(
        same_code(function, function_in(known), names) for known, names in _ROTATIONS
    )


def function_in(value: Any) -> Any:
    """The `kernels` package wraps some functions in a module, which holds them in a closure."""
    is_wrapped = isinstance(value, nn.Module)
    return inspect.getclosurevars(type(value).forward).nonlocals["func"] if is_wrapped else value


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
    if fits and q.dtype is k.dtype is cos.dtype is sin.dtype:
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
        cos, back = cos[:, :, None], back[:, :, None]
        return *(x * cos + llama.rotate_half(x) * back for x in (q, k)), None, None
