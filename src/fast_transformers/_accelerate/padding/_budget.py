"""Whether a batch has enough padding that skipping it saves time."""

from torch import Tensor, nn

from ..._layers.quantized_weight import Int8Weight
from ._forms import Tokens

# What lazy tensors cost, as multiplications in floats that take as long.
COST_OF_A_LAYER = 1 << 25  # The Python around one dense layer.
COST_OF_A_SCORE = 200  # Marking an entry of an attention that runs on whole tensors.
SMALLEST_SHARE = 1 / 6  # Less than this does not pay for gathering the real rows.
_INT8_SPEEDUP = 4


class Budget:
    def __init__(self, model: nn.Module) -> None:
        layers = (x for x in model.modules() if not isinstance(x, nn.Embedding))
        weights: list[Tensor] = [
            x for layer in layers for x in layer.parameters(recurse=False) if x.dim() == 2
        ]
        self._layers = max(len(weights), 1)
        self._of_a_token = sum(
            x.numel() / (_INT8_SPEEDUP if isinstance(x, Int8Weight) else 1) for x in weights
        )
        self._scores_of_a_pair = 0.0  # Known once a call has shown how the model attends.

    def pays(self, padded: int, batch: int, length: int) -> bool:
        scores = self._scores_of_a_pair * batch * length**2
        cost = COST_OF_A_LAYER * self._layers + COST_OF_A_SCORE * scores
        return padded >= SMALLEST_SHARE * batch * length and padded * self._of_a_token >= cost

    def learn(self, masks: list[Tokens]) -> None:
        pairs = sum(x.real.numel() * x.real.shape[1] for x in masks)
        self._scores_of_a_pair = sum(x.scores for x in masks) / pairs
