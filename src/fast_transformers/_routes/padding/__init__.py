"""Computing only the real tokens of a padded batch, in a model that we do not know.

At the first dense layer, a tensor with the mask's shape becomes a `Lazy` one: it has its full
shape, but holds the real rows alone. What is then done with it goes one of three ways.

- `_rowwise`: torch's usual functions, and attention that hides the padding, work on those rows.
- `_probe`: anything else runs twice, with different values for padding. Where the two results
  agree, padding does not matter.
- `_tape`: if padding turns out to matter after all, every call so far is repeated in full.

So real positions are right in any model, and no family needs code of its own.
"""

from ._lazy import Lazy, attend, rowwise, start
from ._route import SkipPadding, mask_argument

__all__ = ["Lazy", "SkipPadding", "attend", "mask_argument", "rowwise", "start"]
