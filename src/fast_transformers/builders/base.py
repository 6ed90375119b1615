"""The ways to fill a builder with options."""

import argparse
from collections.abc import Mapping
from typing import Any, TypeVar

from .._support.options import flag, nearest_match

_Builder = TypeVar("_Builder", bound="BaseBuilder")


class BaseBuilder:
    """A mutable set of options, as attributes. Each `get()` makes new modules from them."""

    @classmethod
    def from_kwargs(cls: type[_Builder], **kwargs: Any) -> _Builder:
        """A builder with these options. `strict=False` skips unknown names."""
        strict = kwargs.pop("strict", True)
        return cls.from_dictionary(kwargs, strict=strict)

    @classmethod
    def from_namespace(
        cls: type[_Builder], args: argparse.Namespace, strict: bool = False
    ) -> _Builder:
        """A builder with the options among parsed command-line arguments."""
        return cls.from_dictionary(vars(args), strict=strict)

    @classmethod
    def from_dictionary(
        cls: type[_Builder], dictionary: Mapping[str, Any], strict: bool = True
    ) -> _Builder:
        """A builder with these options. An unknown name is a ValueError if `strict`."""
        strict = strict is not None and flag("strict", strict)
        builder = cls()
        known = builder._option_names()
        for name, value in dictionary.items():
            if name in known:
                setattr(builder, name, value)
            elif strict:
                raise ValueError(builder._unknown_option(name))
        return builder

    def _option_names(self) -> set[str]:
        """Every name that can be set."""
        return {name for name in dir(self) if self._is_own_option(name)}

    def _is_own_option(self, name: str) -> bool:
        """Whether `name` is a public attribute, and neither a method nor a read-only property."""
        if name.startswith("_") or not hasattr(type(self), name):
            return not name.startswith("_") and name in vars(self)
        member = getattr(type(self), name)
        return member.fset is not None if isinstance(member, property) else not callable(member)

    def _unknown_option(self, name: str) -> str:
        hint = nearest_match(name, self._option_names())
        return f"{type(self).__name__} has no option {name!r}. {hint}"
