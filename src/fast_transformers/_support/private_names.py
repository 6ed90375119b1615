"""Private names of torch and transformers, which any release may drop or change.

Each is fetched here with a harmless stand-in. Once one of torch's has failed, no kernel and no
shortcut runs. Once one of transformers' has, its modules get no routes of their own.
"""

from collections.abc import Callable
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

#: By package, what is wrong with it.
FAULTS: dict[str, list[str]] = {"torch": [], "transformers": []}


def private(name: str, otherwise: Any, works: Callable[[Any], object] | None = None) -> Any:
    """The object "module:attribute", or `otherwise` if it is missing or fails the check `works`."""
    faults, fault = FAULTS[name.partition(":")[0].partition(".")[0]], "is missing"
    try:
        found = resolve_name(name)
        if works is None:
            return found
        if faults:  # The check might lean on what has failed, and the plain path runs anyway.
            return otherwise
        fault = "behaves otherwise than we know it to"
        if works(found):
            return found
    except Exception:  # Whatever a changed function may raise.
        pass
    faults.append(f"{name.replace(':', '.')} {fault}")
    return otherwise


def home_of(name: str, otherwise: Any) -> Any:
    """The module with the variable "module:attribute", whose type must be that of `otherwise`."""
    module, _, variable = name.partition(":")
    if private(name, None, lambda value: type(value) is type(otherwise)) is None:
        return SimpleNamespace(**{variable: otherwise})
    return resolve_name(module)


def first_fault(package: str) -> str | None:
    """Why the plain path must run, if it must."""
    return next(iter(FAULTS[package]), None)
