"""The way back: a model that still is of a published family, as transformers stores one."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from .._families import LANGUAGE_MODELS, Part
from .._support.plain import runs_shipped_code
from .._support.torch_internals.modules import has_hooks
from . import _generation_config
from ._checkpoint import optional
from ._loading import empty_model
from ._measuring import measured
from ._rebuilding import parts
from ._stored import HEAD, stored_weights

# These change no logit: a language model is always causal, and runs in eval mode once loaded.
_HARMLESS = {"event_dispatcher", "causal", "p", "inplace", "skip_padding", "stop_tokens"}
_HARMLESS |= {"padding_idx", "trained_length"}
_HARMLESS |= {"vocab_size", "n_kv_heads", "norm_eps"}  # The weights and the norms show these.


def as_transformers(
    model: Any, base: type
) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Any] | None]:
    """Its config, weights and generation config."""
    if type(model).forward is not base.forward:  # type: ignore[attr-defined]
        raise _refusal("The model", "has a forward of its own")
    if not model.encoder.layers:
        raise _refusal("encoder", "has no layers")
    tokens, generation_config = _generation_config.published(model)
    tied = model._saved_options()["tie_embeddings"]
    part, config = _family_of(model, base, tokens | {"tie_word_embeddings": tied})
    config.architectures, config.dtype = [part.files.architecture], model.embedding.weight.dtype
    weights = {
        x.name if x.name == HEAD else f"{part.files.prefix}.{x.name}": x.value()
        for x in stored_weights(model, part, part.links(part.plan(config)), model)
    }
    return config.to_diff_dict(), weights, generation_config


def _family_of(model: Any, base: type, fields: dict[str, Any]) -> tuple[Part, Any]:
    """The first whose config builds this very model. Failing that, the nearest names the fault."""
    options, misses = measured(model), []
    invalid = optional("huggingface_hub.errors").StrictDataclassError
    for part in LANGUAGE_MODELS.values():
        with suppress(invalid, ValueError):
            config = _config(part, options, fields)
            found = list(_differences(model, empty_model(base, part.plan(config)), ""))
            if not found:
                return part, config
            misses.append(found)
    path, reason = min(misses, key=len)[0] if misses else ("", "has sizes that no config allows")
    raise _refusal(path.rstrip(".") or "The model", reason)


def _config(part: Part, options: dict[str, Any], further: dict[str, Any]) -> Any:
    """The family's table of fields, read backwards."""
    kind = optional("transformers").CONFIG_MAPPING[part.files.model_type]
    left_out = () if part.fixed.get("partial_rope") else ("partial_rotary_factor",)
    ropes = {
        layer_type: {key: x for key, x in rope.items() if key not in left_out}
        for layer_type, rope in options["rope"].items()
    }
    rope = ropes if part.fixed.get("rope_by_type") else next(iter(ropes.values()))
    known = {option: x for option, x in (options | {"rope": rope}).items() if x is not None}
    if "layer_types" not in [x.name for x in dataclasses.fields(kind)]:
        del known["layer_types"]
        known["window"] = options["window"]  # It alone says whether layers slide.
    fields = {name: known[option] for option, name in part.fields.items() if option in known}
    if options["window"] is not None and part.files.window_switch:
        fields[part.files.window_switch] = True
    return kind(**further | fields)


def _refusal(where: str, reason: str) -> ValueError:
    return ValueError(
        f"{where} {reason}, so transformers cannot load this as a model of a known family. Save "
        "it without format=, and load it with LanguageModel.from_pretrained."
    )


def _differences(ours: Any, theirs: nn.Module, path: str) -> Iterator[tuple[str, str]]:
    if path and type(ours) is not type(theirs):
        yield path, f"is a {type(ours).__name__}, where they have a {type(theirs).__name__}"
    if has_hooks(ours) or "forward" in vars(ours) or (path and not runs_shipped_code(ours)):
        yield path, "is hooked or patched"
    found, expected = parts(ours), parts(theirs)
    for name in {**expected, **found}:
        a, b = found.get(name), expected.get(name)
        # Under a causal mask, only the half of a window behind counts.
        if name == "local_context" and type(ours) is type(theirs):
            a, b = ours.window()[0], theirs.window()[0]  # type: ignore[operator]
        if isinstance(a, nn.Module) and isinstance(b, nn.Module):
            yield from _differences(a, b, f"{path}{name}.")
        elif name in _HARMLESS:
            continue
        elif name in expected or isinstance(a, (nn.Module, Tensor)):
            a, b = (tuple(x.shape) if isinstance(x, torch.Tensor) else x for x in (a, b))
            if a != b:
                yield f"{path}{name}", f"is {a!r:.60}, where they have {b!r:.60}"
