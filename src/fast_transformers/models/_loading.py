"""A published checkpoint as a LanguageModel, by its family's file."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._families import LANGUAGE_MODELS, Part
from .._families.building import build
from .._families.plan import Plan, require, require_all
from .._layers.quantizing import quantize_layers
from . import _generation_config
from ._checkpoint import CONFIG, Checkpoint, optional, some
from ._stored import HEAD, Stored, stored_weights

_BY_TYPE = LANGUAGE_MODELS | {x.files.within: x for x in LANGUAGE_MODELS.values() if x.files.within}
_BESIDE_STACK = "embedding", "head", "input_layer"
# With these, transformers would read other files, or other weights.
_ONLY: dict[str, list[Any]] = {
    "quantization_config": [None],
    "configuration_files": [None, []],
    "gguf_file": [None],
}
_IN_INT8 = (
    "This is a model of transformers in int8. Load it with AutoModelForCausalLM.from_pretrained, "
    "or load the float model here, with quantize=True."
)


def load(kind: Any, checkpoint: Checkpoint, dtype: torch.dtype, quantize: bool) -> Any:
    """A model of the class `kind`, with the checkpoint's weights, tokens and settings."""
    mark = checkpoint.config.get("quantization_config")
    if isinstance(mark, dict) and mark.get("quant_method") == "fast-transformers":
        raise ValueError(_IN_INT8)
    part, config = _text_config(checkpoint.config)
    tied = config.tie_word_embeddings or checkpoint.config.get("tie_word_embeddings", False)
    plan = part.plan(config)
    model = empty_model(kind, plan).to(dtype)
    model.trained_length = plan.trained_length
    size = model.vocab_size
    if part.files.freezes_padding and config.pad_token_id in range(-size, size):
        model.embedding.padding_idx = config.pad_token_id % size
    _generation_config.read(model, checkpoint, config)
    _fill(model, part, plan, checkpoint.read_weights(), tied, quantize_layers if quantize else id)
    return model


def empty_model(kind: Any, plan: Plan) -> Any:
    """On the meta device."""
    body = build(plan, owned=True)
    with torch.device("meta"):
        model = kind(plan.vocabulary, body.stack)
    if plan.learned_positions or plan.scales_tokens:
        model.input_layer = layer = body.embedding
        layer.tokens, layer.scales_vectors, layer.types_are_tokens = None, True, False
    return model


def _text_config(fields: dict[str, Any]) -> tuple[Part, Any]:
    """transformers' own config object, which knows the defaults and the older spellings."""
    require("model_type", fields.get("model_type"), list(_BY_TYPE))
    part = _BY_TYPE[fields["model_type"]]
    text = fields.get("text_config") if fields["model_type"] == part.files.within else None
    for given in fields, text if isinstance(text, dict) else {}:
        require_all(given, {**_ONLY, **part.limits, **part.files.only})
    transformers, errors = optional("transformers"), optional("huggingface_hub.errors")
    try:
        config = transformers.AutoConfig.for_model(**fields).get_text_config()
        if "rope" in part.fields:
            # As its layers do: only now is an original length beside the scaling put into it.
            config.standardize_rope_params()
    except (errors.StrictDataclassError, KeyError, TypeError, ArithmeticError) as error:
        raise ValueError(f"{CONFIG} is invalid: {error}") from error
    require("text_config's model_type", config.model_type, [part.files.model_type])
    return part, config


def _fill(
    model: Any,
    part: Part,
    plan: Plan,
    weights: dict[str, Tensor],
    tied: bool,
    finish: Callable[[nn.Module], Any],
) -> None:
    """Every weight must be used. `finish` gets each piece of the model once that is whole."""
    prefix = re.compile(rf"^({part.files.prefix}\.)?(language_model\.)?(model\.)?")
    named = ((prefix.sub("", name), x) for name, x in weights.items())
    unread = {name: x for name, x in named if not re.match(part.files.unused, name)}
    table = f"{part.modules['embedding.tokens']}.weight"
    if tied and table not in unread and HEAD in unread:
        unread[table] = unread.pop(HEAD)
    # As in transformers, a head that differs from the embedding overrules the config.
    if tied and (HEAD not in unread or torch.equal(unread[HEAD], unread[table])):
        unread.pop(HEAD, None)
        model.head.weight = model.embedding.weight
    is_tied, links = model.head.weight is model.embedding.weight, list(part.links(plan))
    others = [x for name, x in model.named_children() if name in _BESIDE_STACK]
    for piece in nn.ModuleList(others), *model.encoder.layers, model.encoder.norm:
        piece.to_empty(device="cpu")
        if is_tied:
            model.head.weight = model.embedding.weight
        for stored in stored_weights(model, part, links, piece):
            stored.fill(_take(unread, stored))
        finish(piece)
    if unread:
        raise ValueError(f"The checkpoint has {some(unread)}, for which {CONFIG} has no place.")


def _take(unread: dict[str, Tensor], stored: Stored) -> Tensor:
    name, x = stored.name, unread.pop(stored.name, None)
    if x is not None and x.dtype is torch.uint8 and x.dim() == 4:
        raise ValueError(_IN_INT8)
    if x is None or x.shape != stored.shape:
        found = "missing" if x is None else tuple(x.shape)
        raise ValueError(f"The weight {name} is {found}, but {CONFIG} calls for {stored.shape}.")
    if not x.is_floating_point() or x.itemsize < 2:
        raise ValueError(
            f"The weight {name} is {x.dtype}: load the float model, with quantize=True."
        )
    return x
