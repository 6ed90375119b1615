"""Rename the weights of other libraries' transformers so that ours can load them."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import IO, Any, ClassVar

import torch

_Pairs = list[tuple[str, Any]]


class MappingRule:
    """Turns one entry of a state_dict into any number of entries."""

    def matches(self, key: str) -> bool:
        """Whether the rule applies to this key."""
        raise NotImplementedError

    def apply(self, key: str, value: Any) -> _Pairs:
        """The (key, value) pairs that replace the entry."""
        raise NotImplementedError


class IdentityRule(MappingRule):
    """Passes on every entry."""

    def matches(self, key: str) -> bool:
        return True

    def apply(self, key: str, value: Any) -> _Pairs:
        return [(key, value)]


class NotRule(IdentityRule):
    """Passes on the entries that `rule` does not match."""

    def __init__(self, rule: MappingRule) -> None:
        self.rule = rule

    def matches(self, key: str) -> bool:
        return not self.rule.matches(key)


class OrRule(MappingRule):
    """Applies the first of `rules` that matches."""

    def __init__(self, *rules: MappingRule) -> None:
        self.rules = rules

    def matches(self, key: str) -> bool:
        return any(rule.matches(key) for rule in self.rules)

    def apply(self, key: str, value: Any) -> _Pairs:
        for rule in self.rules:
            if rule.matches(key):
                return rule.apply(key, value)
        return []


class RegexRule(MappingRule):
    """Substitutes `replace` for the regular expression `search`, wherever in the key it is."""

    def __init__(self, search: str, replace: str) -> None:
        self.search = re.compile(search)
        self.replace = replace

    def matches(self, key: str) -> bool:
        return self.search.search(key) is not None

    def apply(self, key: str, value: Any) -> _Pairs:
        return [(self.search.sub(self.replace, key), value)]


class _DropRule(RegexRule):
    def __init__(self, search: str) -> None:
        super().__init__(search, "")

    def apply(self, key: str, value: Any) -> _Pairs:
        return []


class PytorchAttentionWeightsRule(MappingRule):
    """Splits the joint input projection of `nn.MultiheadAttention` into query, key and value."""

    _source = re.compile(r"self_attn\.in_proj_(weight|bias)$")
    _target = "attention"

    def matches(self, key: str) -> bool:
        return self._source.search(key) is not None

    def apply(self, key: str, value: Any) -> _Pairs:
        if len(value) % 3:
            raise ValueError(f"{key} has {len(value)} rows, which do not split into three.")
        return [
            (self._source.sub(rf"{self._target}.{name}_projection.\1", key), third)
            for name, third in zip(("query", "key", "value"), value.chunk(3), strict=True)
        ]


class _PytorchCrossAttentionWeightsRule(PytorchAttentionWeightsRule):
    _source = re.compile(r"multihead_attn\.in_proj_(weight|bias)$")
    _target = "cross_attention"


class SimpleMapper:
    """Maps each entry by the first rule that matches it.

    Entries that no rule matches are kept if `add_identity`, and dropped otherwise.
    """

    def __init__(self, rules: Iterable[MappingRule] = (), add_identity: bool = True) -> None:
        self._rules = [*rules, IdentityRule()] if add_identity else [*rules]

    def map(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """A new state_dict, whose tensors share memory with the given ones."""
        rule = OrRule(*self._rules)
        return dict(pair for entry in state_dict.items() for pair in rule.apply(*entry))

    @classmethod
    def load_file(
        cls,
        filepath: str | os.PathLike[str] | IO[bytes],
        model_root: str | None = None,
        map_location: Any = None,
        **other_args: Any,
    ) -> dict[str, Any]:
        """Load a checkpoint and map all of it, or only its entry `model_root`.

        `other_args` go to `torch.load`; `weights_only` is True unless they say otherwise.
        """
        other_args.setdefault("weights_only", True)
        checkpoint = torch.load(filepath, map_location=map_location, **other_args)
        if model_root is None:
            return cls().map(checkpoint)
        if model_root not in checkpoint:
            raise KeyError(f"model_root is {model_root!r}, but the file has {list(checkpoint)}.")
        return {**checkpoint, model_root: cls().map(checkpoint[model_root])}


class PytorchMapper(SimpleMapper):
    """For `nn.TransformerEncoder` and `nn.TransformerDecoder`."""

    def __init__(self) -> None:
        projection = r"\.([a-z]+)_proj(?:ection)?\."
        super().__init__(
            [
                _DropRule(r"\.softmax_temp$"),
                PytorchAttentionWeightsRule(),
                _PytorchCrossAttentionWeightsRule(),
                RegexRule(rf"(layers\.\d+)\.self_attn{projection}", r"\1.attention.\2_projection."),
                RegexRule(rf"multihead_attn{projection}", r"cross_attention.\1_projection."),
            ]
        )

    def map(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        # Only its neighbour tells a decoder's self attention from an encoder's.
        decoder_layers = {
            key.partition("multihead_attn.")[0] for key in state_dict if "multihead_attn." in key
        }
        renamer = SimpleMapper(
            RegexRule(rf"^({re.escape(layer)})attention\.", r"\1self_attention.")
            for layer in decoder_layers
        )
        return renamer.map(super().map(state_dict))


class HugginfaceBertEncoderMapper(SimpleMapper):
    """For the `encoder` of a Hugging Face BERT model."""

    RULES: ClassVar[list[MappingRule]] = [
        RegexRule(rf"layer\.(\d+)\.{theirs}\.", rf"layers.\1.{ours}.")
        for theirs, ours in [
            (r"attention\.self\.(query|key|value)", r"attention.\2_projection"),
            (r"attention\.output\.dense", "attention.out_projection"),
            (r"attention\.output\.LayerNorm", "norm1"),
            (r"intermediate\.dense", "linear1"),
            (r"output\.dense", "linear2"),
            (r"output\.LayerNorm", "norm2"),
        ]
    ]

    def __init__(self) -> None:
        super().__init__(self.RULES)


class LongformerMapper(SimpleMapper):
    """For the `encoder` of a Hugging Face Longformer, without its global projections."""

    def __init__(self) -> None:
        drop_global = _DropRule(r"(query|key|value)_global")
        super().__init__([drop_global, *HugginfaceBertEncoderMapper.RULES])
