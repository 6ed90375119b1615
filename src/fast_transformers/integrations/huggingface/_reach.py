"""Which attention layers a switch reaches: those that ask transformers' interface."""

import inspect
import re
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..._accelerate.huggingface.table import INTERFACE
from ..._support.names import names_in

_WHOLE_ATTENTIONS = {
    "scaled_dot_product_attention",
    "multi_head_attention_forward",
    "eager_attention_forward",
}
_SOFTMAXES = {"softmax", "Softmax"}


def asks_the_interface(module: nn.Module) -> bool:
    return not isinstance(module, PreTrainedModel) and INTERFACE in _mentioned(module)


def report_unreached(model: nn.Module, name: str, changes_results: bool) -> None:
    """Refuses a model of which some attention layers would stay as they are.

    It only warns where their results are those asked for, and for heads that pool or lie outside.
    """
    models = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
    configs = {id(x) for part in models for x in _configs(part.config)}
    left = {path: x for path, x in model.named_modules() if _stays(path, x, configs)}
    if not left:
        return
    inside = {x for part in models for x in part.modules()}
    heads = {x for m in inside if "Pooling" in type(m).__name__ for x in m.modules()}
    serious = [path for path, x in left.items() if changes_results and x in inside - heads]
    paths = serious or list(left)
    more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    fact = (
        f"{paths[0]} ({type(left[paths[0]]).__name__}){more} cannot be switched to {name!r} "
        "through transformers' AttentionInterface"
    )
    if serious:
        raise ValueError(f"{fact}. To switch only the other layers, pass allow_partial=True.")
    warnings.warn(f"{fact}. Only the other layers are switched.", stacklevel=3)


def _mentioned(module: nn.Module) -> set[str]:
    methods = (x for kind in type(module).__mro__[:-2] for x in vars(kind).values())
    return set().union(*(names_in(x) for x in methods if inspect.isfunction(x)))


def _configs(config: Any) -> Iterator[Any]:
    """Those in which `set_attn_implementation` records its choice."""
    yield config
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            yield from _configs(inner)


def _stays(path: str, module: nn.Module, configs: set[int]) -> bool:
    """Whether it computes attention by itself, or asks the interface with a config of its own."""
    names = _mentioned(module)
    if asks_the_interface(module):
        if hasattr(module, "config") and id(module.config) not in configs:
            return True
        names = set(names_in(type(module).forward))  # A subclass may have replaced it.
        if names & {INTERFACE, "forward"}:
            return False
    elif isinstance(module, PreTrainedModel) or any(map(asks_the_interface, module.children())):
        return False
    # Routers and losses take a softmax too. Like transformers, we know attention by its name.
    is_named = re.search("Attention|Attn", type(module).__name__) or re.search(
        r"(\b|self_|cross_)(attention|attn|self)$", path
    )
    return bool(names & _WHOLE_ATTENTIONS or (is_named and names & _SOFTMAXES))
