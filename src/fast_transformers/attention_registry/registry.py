"""Registries map the name of an attention type to its class and options."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._support.options import flag, nearest_match, real
from .spec import Spec

_GLOBALS = ("AttentionRegistry", "RecurrentAttentionRegistry", "RecurrentCrossAttentionRegistry")


# The built-in names that no program can have registered, since every release had them.
_RESERVED = frozenset(
    """full local linear causal-linear conditional-full retention gated-linear delta exact-topk
    clustered improved-clustered causal-improved-clustered reformer aft-full aft-simple
    softmax_temp attention_dropout event_dispatcher local_context query_dimensions feature_map
    length_limit model_dimensions n_heads n_kv_heads topk clusters iterations bits hash_bias
    chunk_size rounds masked max_sequence_length aft_parameterization aft_legacy""".split()
)


class Registry:
    """Attention types by name. Types that share the name of an option share its spec."""

    def __init__(self) -> None:
        self._types: dict[str, tuple[Any, list[str]]] = {}
        self._specs: dict[str, Spec] = {}
        # Types and options that came later, and so give way to a program's own of the same name.
        self._yielding: set[str] = set()

    def register(
        self, key: str, class_object: Any, parameter_tuples: Iterable[tuple[str, Spec]]
    ) -> None:
        """Add a class, with a (name, spec) pair for each keyword that builders should pass it."""
        options = list(parameter_tuples)
        taken = self._yielding & {key, *dict(options)}
        self._add(key, class_object, options, taken)

    def _offer(self, key: str, class_object: Any, options: list[tuple[str, Spec]]) -> None:
        """`register`, for names that a program may yet take."""
        new = {key, *dict(options)} - self._specs.keys() - _RESERVED
        self._add(key, class_object, options, self._yielding & {key})
        self._yielding = self._yielding | new

    def _add(
        self, key: str, class_object: Any, options: list[tuple[str, Spec]], taken: set[str]
    ) -> None:
        if key in self._types and key not in taken:
            raise ValueError(f"An attention named {key!r} is already registered.")
        # Nothing is stored until all of it is known to be good.
        specs = {name: spec for name, spec in self._specs.items() if name not in taken}
        for name, spec in options:
            if specs.setdefault(name, spec) != spec:
                raise ValueError(
                    f"Option {name!r} of {key!r} has the spec {spec!r}, but is already registered "
                    f"with {specs[name]!r}. Use that spec or another name."
                )
        self._specs, self._yielding = specs, self._yielding - taken
        self._types = {
            other: (kind, [name for name in names if name not in taken])
            for other, (kind, names) in self._types.items()
        }
        self._types[key] = (class_object, [name for name, _ in options])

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
        # The specs of built-in options are the plain ones, since users register the same names.
        # What more is known of those options is checked here.
        if key == "softmax_temp" and isinstance(value, Tensor):
            return real(key, value)
        if key in self._yielding and isinstance(value, Tensor) and value.dim():
            return value
        if key == "aft_legacy" and value is not None:
            return flag(key, value)
        try:
            converted = self._specs[key].get(value)
        except (ValueError, TypeError) as error:
            problem = "is required, but is not set." if value is None else f"is invalid: {error}"
            raise ValueError(f"{key} {problem}") from error
        if key in ("softmax_temp", "attention_dropout") and isinstance(converted, float):
            real(key, converted)
        return converted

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
