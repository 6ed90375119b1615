"""Which argument of a module is a mask of padding, and which input that mask describes."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

#: The names of masks, and those of the inputs that they describe.
_INPUTS = {
    "attention_mask": ("input_ids", "inputs_embeds"),
    "src_key_padding_mask": ("src",),
    "tgt_key_padding_mask": ("tgt",),
    "key_padding_mask": (),
}
#: They have an entry for each token of that input, and so are no sequence of their own.
_COMPANIONS = "labels", "position_ids", "token_type_ids"
_SETTINGS = bool, int, float, str, type(None)


def mask_argument(module: nn.Module) -> str | None:
    """The argument of a module that holds the padding of its input, if it has one."""
    names = inspect.signature(type(module).forward).parameters
    found = [name for name in _INPUTS if name in names]
    # An encoder and a decoder each have their own, and get it themselves.
    return found[0] if len(found) == 1 else None


def real_positions(name: str, mask: Tensor) -> Tensor | None:
    """Bool (N, L). None for a mask that is added to scores. In torch's, True or −∞ is padding."""
    if name == "attention_mask":
        return mask > 0 if torch.equal(mask > 0, mask != 0) else None
    return mask != -torch.inf if mask.is_floating_point() else mask == 0


def input_of(module: Any, mask: str, given: dict[str, Any]) -> tuple[list[str], bool] | None:
    """The arguments that hold the mask's input, and whether its batch comes first.

    The mask's name must say which they are, or the module must have been given nothing else.
    """
    sizes, is_theirs = tuple(given[mask].shape), _is_documented(module)
    if sizes[0] == sizes[1] and not is_theirs:
        return None  # It may as well say which query sees which key.
    if isinstance(module, nn.MultiheadAttention):
        names = ["query", "key", "value"]
    elif not (names := [x for x in _INPUTS[mask] if given.get(x) is not None]):
        names = [
            name
            for name, x in given.items()
            if not (isinstance(x, _SETTINGS) or name in _COMPANIONS or name.endswith("_mask"))
        ]
        names = names if len(names) == 1 else []
    x = given.get(names[0]) if names else None
    if not isinstance(x, Tensor) or x.is_nested or any(given.get(y) is not x for y in names):
        return None
    for batch_first in _layouts(module, mask, is_theirs):
        if x.shape[:2] == (sizes if batch_first else sizes[::-1]):
            return names, batch_first
    return None


def _is_documented(module: nn.Module) -> bool:
    """Whether its forward is one of torch's or transformers', whose 2-D masks are (N, L)."""
    return type(module).forward.__module__.partition(".")[0] in ("torch", "transformers")


def _layouts(module: nn.Module, mask: str, is_documented: bool) -> tuple[bool, ...]:
    """The values that `batch_first` may have."""
    if mask == "attention_mask":
        return (True,)
    attention = next((x for x in module.modules() if isinstance(x, nn.MultiheadAttention)), None)
    return (attention.batch_first,) if attention and is_documented else (True, False)
