"""Every operator in plain PyTorch, for any device and dtype, in memory linear in the length."""

from ._autograd import differentiate, flagged
from ._convolution import convolution, convolution_backward
from ._dense import (
    ACTIVATIONS,
    activate,
    activate_backward,
    add_product,
    gate,
    gate_backward,
    geglu,
    linear,
    linear_backward,
    norm,
    norm_backward,
    swiglu,
    tanh_gelu,
)
from ._int8 import int8_linear, int8_linear_backward
from ._scan import scan, scan_backward
from ._selection import hash_bits, kmeans, top_blocks, top_keys
from ._selective import selective_scan, selective_scan_backward
from ._softmax import softmax, softmax_backward, softmax_weights
