"""What a published checkpoint says beside its layers: special tokens and generation settings."""

from typing import Any

from ._checkpoint import CONFIG, GENERATION_CONFIG, Checkpoint, optional

_END = "eos_token_id"
_ALWAYS_NAMED = "bos_token_id", _END, "pad_token_id"
_METADATA = "transformers_version", "_from_model_config", "_commit_hash"


def read(model: Any, checkpoint: Checkpoint, config: Any) -> None:
    """Gives the model those of a checkpoint, whose text model has transformers' `config`."""
    fields = checkpoint.read_json(GENERATION_CONFIG)
    if fields is None:  # Only then does transformers look for them in the model's config.
        kind = optional("transformers").GenerationConfig
        try:
            fields = kind.from_model_config(dict(checkpoint.config)).to_diff_dict()
        except (TypeError, ValueError) as error:
            raise ValueError(f"{CONFIG} has an invalid generation setting: {error}") from error
    model.generation_config = settings(fields)
    model.special_tokens = {x: y for x, y in config.to_dict().items() if x.endswith("_token_id")}
    model.stop_tokens = _stop_tokens(fields, config.vocab_size)


def published(model: Any) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Its fields of config.json, and its generation_config.json if it has settings."""
    tokens = dict.fromkeys(_ALWAYS_NAMED) | (model.special_tokens or {})
    fields = model.generation_config
    if tuple(model.stop_tokens) != _stop_tokens(fields or {}, model.vocab_size):
        end = {_END: list(model.stop_tokens) or None}
        tokens, fields = tokens | end, None if fields is None else fields | end
    return tokens, fields


def settings(fields: dict[str, Any]) -> dict[str, Any]:
    """Those of a generation_config.json that set something."""
    return {name: x for name, x in fields.items() if x is not None and name not in _METADATA}


def _stop_tokens(fields: dict[str, Any], vocab_size: int) -> tuple[int, ...]:
    ends: Any = fields.get(_END)
    return tuple(x for x in (ends if isinstance(ends, list) else [ends]) if x in range(vocab_size))
