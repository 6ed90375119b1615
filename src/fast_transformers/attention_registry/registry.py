"""Registries map the name of an attention type to its class and options."""

from collections.abc import Iterable
from typing import Any

from .._options import nearest_match
from .spec import Spec

_GLOBALS = ("AttentionRegistry", "RecurrentAttentionRegistry", "RecurrentCrossAttentionRegistry")


class Registry:
    """Attention types by name. Types that share the name of an option share its spec."""

    def __init__(self) -> None:
        self._types: dict[str, tuple[Any, list[str]]] = {}
        self._specs: dict[str, Spec] = {}

    def register(
        self, key: str, class_object: Any, parameter_tuples: Iterable[tuple[str, Spec]]
    ) -> None:
        """Add a class, with a (name, spec) pair for each keyword that builders should pass it."""
        if key in self._types:
            raise ValueError(f"An attention named {key!r} is already registered.")
        # Nothing is stored until all of it is known to be good.
        specs, names = dict(self._specs), []
        for name, spec in parameter_tuples:
            if specs.setdefault(name, spec) != spec:
                raise ValueError(
                    f"Option {name!r} of {key!r} has the spec {spec!r}, but is already registered "
                    f"with {specs[name]!r}. Use that spec or another name."
                )
            names.append(name)
        self._specs = specs
        self._types[key] = (class_object, names)

    def __contains__(self, key: object) -> bool:
        return key in self._types

    def __getitem__(self, key: str) -> tuple[Any, list[str]]:
        """The class and the names of its options."""
        return self._types[key]

    @property
    def keys(self) -> list[str]:
        """The registered names."""
        return list(self._types)

    def contains_parameter(self, key: str) -> bool:
        """Whether any registered type has this option."""
        return key in self._specs

    def validate_parameter(self, key: str, value: Any) -> Any:
        """The converted value of an option, or ValueError. None stands for an unset option."""
        if key not in self._specs:
            raise ValueError(f"There is no option {key!r}. {nearest_match(key, self._specs)}")
        try:
            return self._specs[key].get(value)
        except (ValueError, TypeError) as error:
            problem = "is required, but is not set." if value is None else f"is invalid: {error}"
            raise ValueError(f"{key} {problem}") from error

    def __deepcopy__(self, memo: dict[int, object]) -> "Registry":
        """A copied builder goes on seeing what is registered later."""
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The global registries are pickled by name."""
        name = next((name for name in _GLOBALS if globals()[name] is self), None)
        return name or super().__reduce_ex__(protocol)


AttentionRegistry = Registry()
RecurrentAttentionRegistry = Registry()
RecurrentCrossAttentionRegistry = Registry()
