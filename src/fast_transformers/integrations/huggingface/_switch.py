"""Switching a loaded model to one of our attentions, through transformers' two interfaces."""

import copy
import inspect
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

from ..._accelerate.huggingface.attention import wants_weights
from ..._accelerate.huggingface.masks import build_mask, read_pattern
from ..._accelerate.huggingface.mixers import Mixer, is_mixer
from ..._accelerate.huggingface.packing import is_hybrid, packing_route
from ..._accelerate.routes.first_pass import FirstPass
from ..._accelerate.routes.route import Route, Routes
from ..._support.options import check_is_module, flag
from ..._support.torch_internals.tracing import inside_compiled_call, never_starts_a_graph
from ...attention_registry import AttentionRegistry
from ...builders import AttentionBuilder
from ._attend import Scores, attend
from ._reach import asks_the_interface, report_unreached

_IMPLEMENTATION = "fast_transformers"
# Arguments with which some models change what attention computes.
_UNSUPPORTED = {
    "sinks": "a sink for each token",
    "indices": "its own choice of keys",
    "block_indices": "its own choice of keys",
    "head_mask": "a head mask",
    "cache": "a paged cache",
}

_Model = TypeVar("_Model", bound=nn.Module)


class _Choice:
    """One layer's attention. It is no child module, so the model's state_dict does not change."""

    # Whether the layer's `is_causal` and `sliding_window` stand in for a missing mask. Eager
    # attention reads neither, so they can be wrong in a model that runs no other.
    flagged = True
    # An encoder shares its config with the decoder, so masks cannot rule out cross attention.
    in_encoder = False

    def __init__(self, name: str, options: dict[str, Any], attention: Any = None) -> None:
        self.name, self.options, self.attention = name, options, attention

    def build(self, width: int) -> Any:
        options = {"query_dimensions": width, **self.options}
        return AttentionBuilder.from_dictionary(options).get(self.name)

    def prepared(self, q: Tensor, training: bool, dropout: float) -> Any:
        """The attention, in its layer's mode and with its layer's dropout."""
        if self.attention is None:
            self.attention = self.build(q.shape[3])
        parts = list(self.attention.modules()) if isinstance(self.attention, nn.Module) else []
        for part in parts:
            part.training = training
        if any(buffer.device != q.device for part in parts for buffer in part.buffers(False)):
            self.attention.to(q.device)
        if self.options.get("attention_dropout") is None:
            dropouts = [part for part in parts if isinstance(part, nn.Dropout)]
            if dropout and not dropouts:
                raise ValueError(
                    f"The model drops attention weights at a rate of {dropout}, but {self.name!r} "
                    "has no dropout. To train without, pass attention_dropout=0 to use_attention."
                )
            for part in dropouts:
                part.p, part.training = dropout, True
        return self.attention


def use_attention(
    model: _Model, name: str, *, allow_partial: bool = False, **options: Any
) -> _Model:
    """Switch a loaded transformers model to a registered attention, in place.

    Other models are left alone. `model.set_attn_implementation("sdpa")` switches back.

    Args:
        model: A PreTrainedModel whose layers use transformers' AttentionInterface.
        name: Any type of AttentionBuilder that has no weights of its own.
        allow_partial: Accept that layers which bypass the interface keep their attention.
        options: That builder's options. The head width, the scale of the scores and the dropout
            come from the model unless they are given here.

    Returns:
        `model`.
    """
    check_is_module(model)
    allow_partial = flag("allow_partial", allow_partial)
    modules = list(model.modules())
    models = [module for module in modules if isinstance(module, PreTrainedModel)]
    if not models:
        raise TypeError(f"model is a {type(model).__name__}, but must be a PreTrainedModel.")
    common = _common_attention(name, options)
    if options.get("global_tokens") and any("Rotary" in type(x).__name__ for x in modules):
        raise ValueError(
            "global_tokens must move rotary positions, which transformers applies by itself. Load "
            "the model with LanguageModel.from_pretrained, and call swap_attention."
        )
    for part in models:
        # transformers itself would only log a warning, and carry on with the old attention.
        if not part._can_set_attn_implementation():
            raise ValueError(
                f"{type(part).__name__} does not use transformers' AttentionInterface, so its "
                "attention cannot be switched."
            )
    layers = list(filter(asks_the_interface, modules))
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no attention layer that uses transformers' "
            "AttentionInterface, so nothing would change. For speed alone, call accelerate."
        )
    if not allow_partial:
        report_unreached(model, name, changes_results=name != "full" or bool(options))
    routes = Routes()  # They stay, and rest while the model is switched back.
    for layer in layers:
        if hasattr(layer, "config"):
            route = routes.add(_Repeatable, layer)
            route.settings.start(before=route.setting())
    for stack in filter(is_hybrid, modules):
        switched = partial(_is_switched, stack)
        routes.add(packing_route(stack), stack, switched)
        for layer in filter(is_mixer, stack.modules()):
            routes.add(Mixer, layer, switched)
    # The choice of attention is kept in the config, which other models may share.
    copies: dict[int, Any] = {}
    for module in modules:
        for attribute, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                setattr(module, attribute, copy.deepcopy(value, copies))
        vars(module)["_fast_attention"] = _Choice(name, options, common)
    for part in models:  # Inner models come later, and so decide for their own layers.
        crosses = "encoder_hidden_states" in inspect.signature(part.forward).parameters
        for module in part.modules():
            choice = vars(module)["_fast_attention"]
            choice.flagged = part._supports_sdpa
            choice.in_encoder = type(part).__name__.endswith("Encoder") and not crosses
        part.set_attn_implementation(_IMPLEMENTATION)
    return model


class _Repeatable(Route):
    """Gives a recomputation the attention of its first pass, if the model was switched since."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.settings: FirstPass[tuple[str, Any]] = FirstPass()

    def setting(self) -> tuple[str, Any]:
        return self.module.config._attn_implementation, vars(self.module).get("_fast_attention")

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        implementation, choice = first = self.settings.same(now := self.setting())
        if first == now:
            return self.stock(*args, **kwargs)
        twin = copy.copy(self.module)
        twin.config, twin._fast_attention = copy.copy(twin.config), choice
        twin.config._attn_implementation_internal = implementation
        return twin.forward(*args, **kwargs)

    @never_starts_a_graph
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self.stock if inside_compiled_call() else self.run)(*args, **kwargs)


def _is_switched(stack: Any) -> bool:
    return bool(stack.config._attn_implementation == _IMPLEMENTATION)


def _common_attention(name: str, options: dict[str, Any]) -> Any:
    """One attention for all layers, or None if each needs its own, for its width and features."""
    parts = name.replace(",", ":").split(":") if isinstance(name, str) else []
    entries = [AttentionRegistry[part] for part in parts if part in AttentionRegistry]
    if not any(getattr(kind, "needs_input", False) for kind, _ in entries):
        attention = _Choice(name, options).build(width=64)  # This checks the name and options.
        if not isinstance(attention, nn.Module) or not list(attention.parameters()):
            return None if any("query_dimensions" in names for _, names in entries) else attention
    raise ValueError(
        f"{name!r} has weights of its own, which the model lacks. Choose a type without any, such "
        'as "full", "local", "linear" or "improved-clustered".'
    )


def _slides(layer: Any, extras: dict[str, Any]) -> bool:
    """Some configs state a window that is longer than any text of their model."""
    longest = getattr(getattr(layer, "config", None), "max_position_embeddings", None)
    size = extras.get("sliding_window")
    return size is not None and 0 < size < (longest or size + 1)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, Tensor | None]:
    """Our entry in transformers' AttentionInterface: (N,H,L,·) tensors in, (N,L,H,D) out."""
    choice = vars(module).get("_fast_attention")
    if choice is None:
        raise ValueError(
            f"This {type(module).__name__} has the config of a switched model, but was not "
            'switched itself. Call use_attention on its model, or set_attn_implementation("sdpa").'
        )
    for argument, meaning in _UNSUPPORTED.items():
        if extras.get(argument) is not None and extras[argument] is not False:
            raise ValueError(
                f"The model asks for {meaning} ({argument}), which {choice.name!r} attention "
                'cannot give it. Call model.set_attn_implementation("eager").'
            )
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if q.shape[0] == 1:  # Learnt queries serve the whole batch.
        q = q.expand(k.shape[0], -1, -1, -1)
    if attention_mask is None and not choice.flagged:
        extras |= {"is_causal": False, "sliding_window": None}
    pattern = read_pattern(module, q, k, attention_mask, extras)
    if choice.in_encoder and pattern.key_mask is not None and q.shape[1] == k.shape[1]:
        pattern = pattern._replace(own_keys=True)
    attention = choice.prepared(q, module.training, dropout)
    if hasattr(attention, "n_blocks") and _slides(module, extras):
        # Its mask shows no window on a short text, nor over a cache that is cut to the window.
        pattern = pattern._replace(window=pattern.window or (k.shape[1], k.shape[1]))
    scale = None if choice.options.get("softmax_temp") else scaling
    scores = Scores(scale, extras.get("softcap"), position_bias, extras.get("s_aux"))
    return attend(attention, q, k, v, pattern, scores, wants_weights(module, extras))


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, build_mask)
