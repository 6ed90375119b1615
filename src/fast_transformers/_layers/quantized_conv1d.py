"""GPT-2's Conv1D in int8. Only a model that has one imports this, and with it transformers."""

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from .quantized import Quantized
from .quantized_weight import project


class QuantizedConv1D(Quantized, Conv1D):
    """It is no Linear, since that is how PEFT tells which way round a weight lies."""

    transposed = True

    @property
    def _shape(self) -> tuple[int, int]:
        return self.nf, self.nx

    def forward(self, x: Tensor) -> Tensor:
        return project(self.weight, x, self.bias, self._shape)

    def __repr__(self) -> str:
        return f"Quantized{super().__repr__()}"
