"""What softmax does once a row, which is too little to deserve a kernel in each back end.

With P the weights and dP their gradient, that of the scores is P · (dP − mean), where a row's
mean is dO·O − d_lse. So a kernel that takes the means as an input serves `return_lse` unchanged.
"""

import torch
from torch import Tensor


def log_sum_exp(peak: Tensor, total: Tensor) -> Tensor:
    """Contiguous (N,L,H) from the results (N,H,L); −∞ in an empty row."""
    empty = total == 0
    lse = torch.where(empty, -torch.inf, peak + torch.where(empty, 1, total).log())
    return lse.mT.contiguous()


def row_means(output: Tensor, d_output: Tensor | None, d_lse: Tensor | None) -> Tensor:
    """dO·O − d_lse, (N,L,H), from the wide output. It is 0 for padding, whose output may be NaN."""
    if d_output is None:
        means = output.new_zeros(output.shape[:3])
    else:
        means = torch.where(d_output == 0, 0, d_output * output).sum(3)
    return means if d_lse is None else means - d_lse


def sink_gradient(sinks: Tensor, peak: Tensor, total: Tensor, means: Tensor) -> Tensor:
    """(H,) from the results (N,H,L) and the means (N,L,H): a sink has no value, so its dP is 0."""
    weights = ((sinks[:, None] - peak).exp() / total).mT
    return -torch.where((means == 0) | (total.mT == 0), 0, weights * means).sum((0, 1))
