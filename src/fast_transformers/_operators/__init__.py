"""The operators: one call of `backends.calls` each, known to autograd and to compilers."""

from ..backends import calls
from .operator import Operator

softmax = Operator("softmax", calls.Softmax, inputs=5, outputs=2)
scan = Operator("scan", calls.Scan, inputs=7, outputs=3)
convolution = Operator("convolution", calls.Convolution, inputs=4, outputs=2)
top_keys = Operator("top_keys", calls.TopKeys)
top_blocks = Operator("top_blocks", calls.TopBlocks)
hash_bits = Operator("hash_bits", calls.HashBits)
kmeans = Operator("kmeans", calls.KMeans)
linear = Operator("linear", calls.Linear, inputs=4, outputs=1)
activate = Operator("activate", calls.Activate, inputs=2, outputs=1)
gate = Operator("gate", calls.Gate, inputs=2, outputs=1)
norm = Operator("norm", calls.Norm, inputs=3, outputs=1)
selective_scan = Operator("selective_scan", calls.SelectiveScan, inputs=6, outputs=2)
int8_linear = Operator("int8_linear", calls.Int8Linear, inputs=2, outputs=1)
int8_adapted = Operator(
    "int8_adapted", calls.Int8Adapted, inputs=4, outputs=1, around="int8_linear"
)
