"""Builders of inner attentions. They take their types and options from a registry."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from .._support.options import nearest_match
from ..attention import InnerAttention
from ..attention_registry import (
    AttentionRegistry,
    RecurrentAttentionRegistry,
    RecurrentCrossAttentionRegistry,
)
from ..attention_registry.registry import Registry
from ..recurrent.attention.stepping import register_steps
from .base import BaseBuilder


class BaseAttentionBuilder(BaseBuilder):
    """Accepts any option of any type in `registry`, and gives each class only its own."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._values: dict[str, Any] = {}
        # What a transformer builder offers for unset options: to all types, and to sized ones.
        self._offered: dict[str, Any] = {}
        self._offered_to_gates: Mapping[str, Any] = {}

    @property
    def available_attentions(self) -> list[str]:
        """The names that `get` accepts."""
        return self._registry.keys

    def validate_attention_type(self, attention_type: str) -> bool:
        """Whether this is a known name, or a well-formed composition of known names."""
        return self._fault_in(attention_type) is None

    def get(self, attention_type: str) -> Any:
        """A new attention. "a:b" is a(b), "a:b,c" is a(b, c), and "a:b:c" is a(b(c))."""
        if fault := self._fault_in(attention_type):
            raise ValueError(fault)
        built: list[Any] = []
        for group in reversed(attention_type.split(":")):
            built = [self._construct(name, built) for name in group.split(",")]
        return built[0]

    def _fault_in(self, attention_type: object) -> str | None:
        if not isinstance(attention_type, str):
            return f'The attention type is {attention_type!r}, but must be a name such as "full".'
        for name in re.split("[:,]", attention_type):
            if name not in self._registry:
                hint = nearest_match(name, self._registry.keys)
                return f"{type(self).__name__} has no attention type {name!r}. {hint}"
        if "," in attention_type.split(":")[0]:
            return (
                f"{attention_type!r} names several attentions, but must build one, as in "
                '"outer:inner1,inner2". For a hybrid stack, give a transformer builder a list.'
            )
        return None

    def _construct(self, name: str, wrapped: list[Any]) -> Any:
        attention, option_names = self._registry[name]
        sized = hasattr(attention, "_own_defaults") or getattr(attention, "needs_input", False)
        known = {**(self._offered_to_gates if sized else {}), **self._offered}
        options = {}
        for option in option_names:
            if option in self._values:
                options[option] = self._values[option]
                continue
            if known.get(option) is None and option in getattr(attention, "_own_defaults", ()):
                continue
            try:
                options[option] = self._registry.validate_parameter(option, known.get(option))
            except ValueError as error:
                raise ValueError(f"Cannot build {name!r}: {error}") from error
        _check_arity(name, attention, wrapped, options)
        return attention(*wrapped, **options)

    def _options_of(self, attention_type: str) -> set[str]:
        return {x for name in re.split("[:,]", attention_type) for x in self._registry[name][1]}

    def _foreign_options(self, attention_type: str) -> set[str]:
        """The options of those classes in a type that are a program's own."""
        entries = [self._registry[name] for name in re.split("[:,]", attention_type)]
        foreign = [names for kind, names in entries if not _has_rule(kind)]
        return set().union(*foreign)

    def _option_names(self) -> set[str]:
        return super()._option_names() | self._registry._specs.keys()

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or self._is_own_option(name):
            super().__setattr__(name, value)
        elif not self._registry.contains_parameter(name):
            raise AttributeError(self._unknown_option(name))
        elif value is None:
            self._values.pop(name, None)
        else:
            self._values[name] = self._registry.validate_parameter(name, value)

    def __getattr__(self, name: str) -> Any:
        """An option's value; if it is unset, its default, or None if it has none."""
        if name.startswith("_"):
            raise AttributeError(name)
        if not self._registry.contains_parameter(name):
            raise AttributeError(self._unknown_option(name))
        if name in self._values:
            return self._values[name]
        spec = self._registry._specs[name]
        return spec.get(None) if spec.check(None) else None


def _has_rule(attention: Any) -> bool:
    return getattr(attention, "attend", InnerAttention.attend) is not InnerAttention.attend


def _check_arity(name: str, attention: Any, wrapped: list[Any], options: dict[str, Any]) -> None:
    try:
        inspect.signature(attention).bind(*wrapped, **options)
    except ValueError:
        return  # It has no signature to check against.
    except TypeError as error:
        raise TypeError(
            f"{name!r} cannot be built around {len(wrapped)} other attentions ({error}). A wrapper "
            'names what it wraps, as in "conditional-full:linear"; other types stand alone, as in '
            '"full".'
        ) from None


class AttentionBuilder(BaseAttentionBuilder):
    """Inner attentions for whole sequences, self and cross."""

    def __init__(self) -> None:
        super().__init__(AttentionRegistry)


class RecurrentAttentionBuilder(BaseAttentionBuilder):
    """Inner self attentions for one token at a time."""

    def __init__(self) -> None:
        register_steps()
        super().__init__(RecurrentAttentionRegistry)


class RecurrentCrossAttentionBuilder(BaseAttentionBuilder):
    """Inner cross attentions for one token at a time."""

    def __init__(self) -> None:
        super().__init__(RecurrentCrossAttentionRegistry)
