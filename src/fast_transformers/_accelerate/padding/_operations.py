"""What we know about torch's functions. One that is in no list gets the true padding."""

from functools import lru_cache
from typing import Any

from torch.overrides import resolve_name

from ..._support.torch_functions import names, writes

#: They read no entry.
METADATA = names(
    """shape size dim ndim ndimension numel nelement len hash dtype device layout requires_grad
    grad_fn is_leaf element_size itemsize get_device is_floating_point is_complex is_inference
    is_cpu is_cuda is_xpu is_mps is_meta is_nested is_sparse is_quantized"""
)
#: They take the shape, dtype and device of their first argument, or of their second.
LIKE_THE_FIRST = names(
    """new_zeros new_ones new_full new_empty new_tensor zeros_like ones_like full_like empty_like
    rand_like randn_like"""
)
LIKE_THE_SECOND = names("to type_as view_as reshape_as expand_as")
#: They show or change the tensor itself, and not just its values.
INTRUSIVE = names(
    """register_hook retain_grad backward grad data_ptr untyped_storage storage storage_offset
    stride is_contiguous as_strided numpy array dlpack reduce_ex"""
)

#: They return the entries as they are, or rounded, and maybe in the same memory.
CASTS = names("to cpu type type_as float double half bfloat16 contiguous detach dropout")
ELEMENTWISE = CASTS | names(
    """add sub rsub subtract mul multiply div rtruediv divide true_divide neg negative abs sign pow
    rpow square sqrt rsqrt reciprocal exp expm1 log log1p erf sin cos tanh sigmoid gelu silu relu
    relu6 leaky_relu elu selu celu mish softplus logsigmoid hardtanh hardswish hardsigmoid clamp
    clip clamp_min clamp_max maximum minimum lerp addcmul round floor ceil nan_to_num where
    masked_fill eq ne lt le gt ge invert and or isnan isinf isfinite long int bool clone"""
)
RESHAPES = names("view reshape view_as reshape_as flatten unflatten ravel squeeze unsqueeze")
VIEWS = RESHAPES | names(
    """transpose t T mT swapaxes permute movedim moveaxis expand expand_as getitem split chunk
    unbind narrow select"""
)
#: They copy some entries of their first argument, as the others say.
SELECTIONS = names("gather index_select take_along_dim masked_select flip roll repeat")
JOINS = names("cat concat stack")
REDUCTIONS = names("sum mean amax amin max min")
#: They mix entries along `dim` alone. For each, the place of that argument, and its default.
ALONG: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(REDUCTIONS | names("prod var std logsumexp argmax argmin any all"), (1, None)),
    **dict.fromkeys(names("softmax log_softmax cumsum cumprod"), (1, None)),
    **dict.fromkeys(names("norm vector_norm normalize repeat_interleave"), (2, None)),
    **dict.fromkeys(names("glu sort argsort"), (1, -1)),
    **dict.fromkeys(JOINS, (1, 0)),
    "topk": (2, -1),
}
#: They mix the last axes of their first argument. "rowwise" is a function of ours that does.
DENSE = names("linear layer_norm rms_norm rowwise")
LOSSES = names("cross_entropy nll_loss")

_NAMESAKES = "torch.embedding", "torch.Tensor.where"  # Their arguments come in another order.


@lru_cache(maxsize=1024)
def identify(function: Any) -> tuple[str, bool]:
    """A function's name, or "" unless it is torch's own, and whether it changes its argument."""
    path = resolve_name(function) or ""
    if not path.startswith("torch."):
        return "", False
    last = path.removesuffix(".__get__").rpartition(".")[2]
    return last.strip("_") + "'" * (path in _NAMESAKES), writes(last)


def argument(args: Any, kwargs: dict[str, Any], place: int, name: str, default: Any = None) -> Any:
    return args[place] if place < len(args) else kwargs.get(name, default)


def dims_of(name: str, args: Any, kwargs: dict[str, Any], rank: int) -> list[int] | None:
    """The axes of a call in ALONG, from 0. None if it names none, or one that does not exist."""
    place, default = ALONG[name]
    dim = argument(args, kwargs, place, "dim", default)
    dims = list(dim) if isinstance(dim, (tuple, list)) else [dim]
    if dims and all(type(x) is int and -rank <= x < rank for x in dims):
        return [x % rank for x in dims]
    return None


def draws(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether one of these calls drops entries at random."""
    if name == "dropout":
        is_on = argument(args, kwargs, 2, "train", kwargs.get("training"))
        return bool(is_on and argument(args, kwargs, 1, "p"))
    if name == "scaled_dot_product_attention":
        return bool(argument(args, kwargs, 4, "dropout_p"))
    return name == "attend" and bool(kwargs.get("dropout"))
