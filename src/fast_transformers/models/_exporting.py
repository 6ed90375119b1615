"""The way back: a model that still is a Llama or a Qwen, as transformers stores one."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._support.plain import runs_shipped_code
from .._support.torch_internals.modules import has_hooks
from ..attention import LocalAttention
from . import _families, _generation_config
from ._checkpoint import optional
from ._published_weights import published
from ._rebuilding import parts

_CLASSES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_5_text": "Qwen3_5"}
# These change no logit: a language model is always causal, and runs in eval mode once loaded.
_HARMLESS = {"event_dispatcher", "causal", "p", "inplace", "skip_padding", "stop_tokens"}
_HARMLESS |= {"padding_idx", "trained_length"}
_HARMLESS |= {"vocab_size", "n_kv_heads", "norm_eps"}  # The weights and the norms show these.


def as_transformers(
    model: Any, base: type
) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Any] | None]:
    """Its config, weights and generation config. Building a model from the config proves it."""
    if type(model).forward is not base.forward:  # type: ignore[attr-defined]
        raise _refusal("The model", "has a forward of its own")
    layers = list(model.encoder.layers)
    if not layers:
        raise _refusal("encoder", "has no layers")
    tokens, generation_config = _generation_config.published(model)
    config = optional("transformers").AutoConfig.for_model(**tokens | _fields(model, layers))
    for path, reason in _differences(model, _families.build(base, config), ""):
        raise _refusal(path.rstrip(".") or "The model", reason)
    config.architectures = [f"{_CLASSES[config.model_type]}ForCausalLM"]
    config.dtype = model.embedding.weight.dtype
    weights = published(model, config.model_type == "qwen3_5_text")
    return config.to_diff_dict(), weights, generation_config


def _refusal(where: str, reason: str) -> ValueError:
    return ValueError(
        f"{where} {reason}, so transformers cannot load this as a Llama or a Qwen. Save it "
        "without format=, and load it with LanguageModel.from_pretrained."
    )


def _read(module: Any, path: str, default: Any = None) -> Any:
    """Whatever is missing will be named when the models are compared."""
    for name in path.split("."):
        module = getattr(module, name, None)
    return default if module is None else module


def _fields(model: Any, layers: list[Any]) -> dict[str, Any]:
    inner = [_read(layer, "attention.inner_attention") for layer in layers]
    names = [type(x).__name__ for x in inner]
    is_hybrid = "GatedFullAttention" in names
    first = layers[names.index("GatedFullAttention") if is_hybrid else 0]
    attention, width = _read(first, "attention"), model._width
    heads = _read(attention, "n_heads", 1)
    has_bias = [_read(attention, f"{x}_projection.bias") is not None for x in ("query", "out")]
    family = "qwen2" if has_bias == [True, False] else "llama"
    family = "qwen3_5_text" if is_hybrid else "qwen3" if _read(attention, "qk_norm") else family
    rope = _read(attention, "rotary_scaling", {"rope_type": "default"})
    rope = rope | {"rope_theta": _read(attention, "rotary_base", 10_000.0)}
    fields = {
        "model_type": family,
        "vocab_size": model.vocab_size,
        "hidden_size": width,
        "intermediate_size": _read(first, "linear2.in_features", 1),
        "num_hidden_layers": len(layers),
        "num_attention_heads": heads,
        "num_key_value_heads": _read(attention, "n_kv_heads", heads),
        "head_dim": _read(attention, "query_projection.out_features", 2 * heads) // heads,
        "rms_norm_eps": _read(first, "norm1.eps", 1e-6),
        "attention_dropout": float(_read(attention, "inner_attention.dropout.p", 0.0)),
        "attention_bias": has_bias[1],
        "tie_word_embeddings": model._saved_options()["tie_embeddings"],
        "rope_parameters": rope,
    }
    if model.trained_length is not None:
        fields["max_position_embeddings"] = model.trained_length
    if family == "llama":
        fields["mlp_bias"] = _read(first, "linear1.bias") is not None
    elif is_hybrid:
        rope["partial_rotary_factor"] = attention.rotary_fraction
        is_delta = [name == "GatedDeltaNetAttention" for name in names]
        fields["layer_types"] = ["linear_attention" if x else "full_attention" for x in is_delta]
        fields |= _delta_fields(inner[is_delta.index(True)]) if any(is_delta) else {}
    elif windows := [x.window()[0] + 1 for x in inner if type(x) is LocalAttention]:
        kinds = ["sliding" if type(x) is LocalAttention else "full" for x in inner]
        fields |= {"layer_types": [f"{x}_attention" for x in kinds], "sliding_window": windows[0]}
        fields["use_sliding_window"] = True
    return fields


def _delta_fields(delta: Any) -> dict[str, int]:
    return {
        "linear_num_key_heads": delta.n_heads,
        "linear_num_value_heads": delta.n_value_heads,
        "linear_key_head_dim": delta.query_dimensions,
        "linear_value_head_dim": delta.value_dimensions * delta.n_heads // delta.n_value_heads,
        "linear_conv_kernel_dim": delta.conv_size,
    }


def _differences(ours: Any, theirs: nn.Module, path: str) -> Iterator[tuple[str, str]]:
    if path and type(ours) is not type(theirs):
        yield path, f"is a {type(ours).__name__}, where they have a {type(theirs).__name__}"
    if has_hooks(ours) or "forward" in vars(ours) or (path and not runs_shipped_code(ours)):
        yield path, "is hooked or patched"
    found, expected = parts(ours), parts(theirs)
    for name in {**expected, **found}:
        a, b = found.get(name), expected.get(name)
        if name == "local_context":  # Under a causal mask, only the half behind counts.
            a, b = ours.window()[0], theirs.window()[0]  # type: ignore[operator]
        if isinstance(a, nn.Module) and isinstance(b, nn.Module):
            yield from _differences(a, b, f"{path}{name}.")
        elif name in _HARMLESS:
            continue
        elif name in expected or isinstance(a, (nn.Module, Tensor)):
            a, b = (tuple(x.shape) if isinstance(x, torch.Tensor) else x for x in (a, b))
            if a != b:
                yield f"{path}{name}", f"is {a!r:.60}, where they have {b!r:.60}"
