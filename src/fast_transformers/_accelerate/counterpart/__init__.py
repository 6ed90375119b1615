"""A published model runs as our own layers, around its own weights.

- `_route`: takes a call if it can, and otherwise leaves it to the routes of the model's modules.
- `_inspection`: the model must be plain, and just what its config says.
- `_arguments`: the call must ask for nothing that our layers lack.
- `decoding`: calls with a cache.
"""

from ._route import Counterpart

__all__ = ["Counterpart"]
