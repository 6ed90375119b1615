"""Computing only the real tokens of a padded batch, in a model that we do not know.

`_route` marks the input that a mask belongs to. At the first dense layer, what comes from that
input becomes `Lazy`: it has its full shape, but holds the real rows alone. `_operations` lists the
calls that can go on from there.

- `_rowwise`, `_views` and `_attention`: those that treat each row alone run on the real rows.
- `_partial`: those that mix rows, as a masked pooling does, note which entries padding reaches.
- `_stacks`: a stack of our own layers skips padding by itself.
- `_tape`: any other call gets the true padding, by repeating in full every call so far.

So real positions are right in any model, and no family needs code of its own.
"""

from ._inputs import mask_argument
from ._lazy import Followed, attend, attend_heads_first, rowwise, start
from ._route import SkipPadding
from ._stacks import is_padded, through_stack, without_laziness

__all__ = [
    "Followed",
    "SkipPadding",
    "attend",
    "attend_heads_first",
    "is_padded",
    "mask_argument",
    "rowwise",
    "start",
    "through_stack",
    "without_laziness",
]
