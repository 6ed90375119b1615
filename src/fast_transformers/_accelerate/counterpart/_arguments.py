"""From the arguments of a model's forward to those of its body."""

from typing import Any

import torch
from torch import Tensor

from ..._families import Part
from ..._support.torch_internals.tensors import is_strided
from ..padding import Followed

_OURS = {
    "input_ids": "inputs",
    "inputs_embeds": "inputs",
    "pixel_values": "inputs",
    "input_features": "inputs",
    "attention_mask": "real",
    "position_ids": "positions",
    "token_type_ids": "types",
    "encoder_hidden_states": "memory",
    "encoder_attention_mask": "memory_real",
}
_REPORTS = "output_attentions", "output_hidden_states"
#: The route reads the first three. Tokenizers and Trainer pass the others to any model.
_ELSEWHERE = "cache", "use_cache", "return_dict", "token_type_ids", "num_items_in_batch"


class Lacking(Exception):
    """A call asks for something that the counterpart cannot do."""


def for_body(part: Part, model: Any, names: list[str], given: dict[str, Any]) -> dict[str, Any]:
    """`given` is the call by keywords, and `names` are those that the model's forward has."""
    found: dict[str, Any] = {}
    for name in _REPORTS:
        if getattr(model.config, name) if given.get(name) is None else given[name]:
            raise Lacking(f"it is asked for {name}")
    for name, x in given.items():
        if x is None or name in _REPORTS:
            continue
        if name in _OURS and name in names:
            if _OURS[name] in found or not _is_tensor(x):
                raise Lacking(f"its {name} is not one that we take")
            found[_OURS[name]] = x
        elif name not in _ELSEWHERE and not (x is False and name in names):
            raise Lacking(f"it is given {name}")
    for name in part.ignores:
        found.pop(name, None)
    if "inputs" not in found or ("memory" in found) != part.cross:
        raise Lacking("its inputs are not the usual ones")
    for name in found.keys() & {"real", "memory_real"}:
        found[name] = _as_bools(found[name])
    if part.embed is None:
        _check_tokens(found, given, model.config)
    elif "real" in found:
        raise Lacking("it is given attention_mask")
    return found


def _is_tensor(x: Any) -> bool:
    return (is_strided(x) or isinstance(x, Followed)) and bool(x.numel())


def _as_bools(mask: Tensor) -> Tensor:
    if mask.dim() != 2:
        raise Lacking("its mask is not (N, L)")
    return (mask.whole() if isinstance(mask, Followed) else mask).bool()


def _check_tokens(found: dict[str, Any], given: dict[str, Any], config: Any) -> None:
    """Whatever does not fit gets the model's own answer."""
    x, memory = found["inputs"], found.get("memory")
    if given.get("input_ids") is None:
        fits = x.dim() == 3 and x.shape[2] == config.hidden_size and x.is_floating_point()
    else:
        fits = x.dim() == 2 and _is_whole(x)
    if fits and memory is not None:
        fits = memory.dim() == 3 and len(memory) == len(x)
        fits = fits and found.get("memory_real", memory[..., 0]).shape == memory.shape[:2]
    for numbers in (found[name] for name in found.keys() & {"positions", "types"}):
        fits = fits and _is_whole(numbers) and numbers.shape in (x.shape[:2], (1, x.shape[1]))
    if fits and "real" in found:
        covers_more = given.get("cache") is not None
        fits = found["real"].shape[: 2 - covers_more] == x.shape[: 2 - covers_more]
    if not fits:
        raise Lacking("its inputs have unusual shapes or dtypes")


def _is_whole(x: Tensor) -> bool:
    return x.dtype in (torch.int64, torch.int32)


def check_attention(part: Part, config: Any, found: dict[str, Any], has_cache: bool) -> None:
    """transformers reads more into some masks and positions than our layers do."""
    real, positions = found.get("real"), found.get("positions")
    if real is None and positions is not None and not has_cache and (positions.diff() != 1).any():
        raise Lacking("its position_ids may mark packed sequences")
    # Where a token sees no key, sdpa and our layers give zeros. Scores that are added give a mean.
    if config._attn_implementation == "sdpa" and not hasattr(
        config, "relative_attention_num_buckets"
    ):
        return
    for mask, is_own in (real, True), (found.get("memory_real"), False):
        if mask is None or mask.all():
            continue
        is_blind = is_own and (
            getattr(config, "sliding_window", None) or (part.causal and not mask[:, 0].all())
        )
        if is_blind or not mask.any(1).all():
            raise Lacking("a padded token may see no key, and would take the mean of all")
