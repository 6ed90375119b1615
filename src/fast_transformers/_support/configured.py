"""The base class of the library's modules: it checks their options, and opens older pickles."""

import functools
import inspect
import types
import typing
from collections import abc
from typing import Any, ClassVar

from torch import Tensor, nn

from .names import names_in
from .options import bias_choice, flag, integer, real

Check = abc.Callable[[str, Any], Any]


class Configured(nn.Module):
    """A module whose options are the annotated arguments of its constructor.

    An option of the wrong type is refused, in the constructor and on later assignment. One that a
    pickle lacks gets its default. A user's subclass may do as it likes with its own arguments and
    attributes.
    """

    _option_checks: ClassVar[dict[str, Check]] = {}
    _option_defaults: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls._option_defaults = _stored_defaults(cls)
        constructors = _constructors(cls) if _is_ours(cls) else []
        cls._option_checks = dict(pair for one in constructors for pair in _checks(one).items())
        if _is_ours(cls) and "__init__" in vars(cls):
            cls.__init__ = _checking(cls.__init__)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__ and name in self._option_checks:
            value = self._option_checks[name](name, value)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._upgrade()
        for name, default in self._option_defaults.items():
            if not hasattr(self, name):
                setattr(self, name, default)

    def _upgrade(self) -> None:
        """Supply what an older pickle lacks, where the constructor's default would be wrong.

        Tensors have their shapes by now, but in torch's legacy file format not yet their values.
        """


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("fast_transformers.")


def _constructors(cls: type) -> list[Any]:
    """The library's `__init__` functions that `cls` inherits, the most basic first."""
    ours = [base for base in reversed(cls.__mro__) if _is_ours(base)]
    return [inspect.unwrap(vars(base)["__init__"]) for base in ours if "__init__" in vars(base)]


def _checking(constructor: Any) -> Any:
    names = list(inspect.signature(constructor).parameters)
    checks = _checks(constructor)

    def checked(name: str, value: Any) -> Any:
        return checks[name](name, value) if name in checks else value

    @functools.wraps(constructor)
    def construct(*args: Any, **keywords: Any) -> None:
        args = (*map(checked, names, args), *args[len(names) :])
        constructor(*args, **{name: checked(name, value) for name, value in keywords.items()})

    return construct


def _checks(constructor: Any) -> dict[str, Check]:
    checks: dict[str, Check] = {}
    for name, parameter in inspect.signature(constructor).parameters.items():
        annotation = parameter.annotation
        is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
        kinds = typing.get_args(annotation) if is_union else (annotation,)
        if name == "bias":
            checks[name] = bias_choice
            continue
        for kind, check in (bool, flag), (int, integer), (float, real):
            if kind in kinds:
                # argparse leaves None for a flag that was not given.
                optional = type(None) in kinds or parameter.default is False
                check = functools.partial(_unless_tensor, check) if Tensor in kinds else check
                checks[name] = functools.partial(_unless_none, check) if optional else check
    return checks


def _unless_tensor(check: Check, name: str, value: Any) -> Any:
    return value if isinstance(value, Tensor) and value.dim() else check(name, value)


def _unless_none(check: Check, name: str, value: Any) -> Any:
    return None if value is None else check(name, value)


def _stored_defaults(cls: type) -> dict[str, Any]:
    """The defaults of those options that a constructor keeps as attributes of the same name."""
    constructors = _constructors(cls)
    attributes = {name for one in constructors for name in names_in(one)}
    return {
        name: parameter.default
        for one in constructors
        for name, parameter in inspect.signature(one).parameters.items()
        if name in attributes and parameter.default is not parameter.empty
    }
