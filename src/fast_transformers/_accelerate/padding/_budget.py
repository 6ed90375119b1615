"""Whether a batch has enough padding that skipping it saves time."""

from torch import Tensor, nn

from ..._layers.quantized_weight import Int8Weight
from ..routes.route import stacked
from ._forms import Tokens

# What lazy tensors cost, as multiplications in floats that take as long.
COST_OF_A_CALL = 1 << 23  # The Python around one call of torch.
COST_OF_A_SCORE = 200  # Marking an entry of an attention that runs on whole tensors.
SMALLEST_SHARE = 1 / 6  # Less than this does not pay for gathering the real rows.
_INT8_SPEEDUP = 4
_CALLS_OF_A_LAYER = 4


class Budget:
    def __init__(self, model: nn.Module) -> None:
        weights = _matrices(model)
        stacks = [x for x in model.modules() if any(y.skips_padding for y in stacked(x))]
        layers = len(weights) + sum(2 - len(_matrices(x)) for x in stacks)
        self._of_a_token = sum(
            x.numel() / (_INT8_SPEEDUP if isinstance(x, Int8Weight) else 1) for x in weights
        )
        # Each call that skips padding shows what these really are.
        self._calls, self._scores_of_a_pair = _CALLS_OF_A_LAYER * max(layers, 1), 0.0

    def pays(self, padded: int, batch: int, length: int) -> bool:
        scores = self._scores_of_a_pair * batch * length**2
        cost = COST_OF_A_CALL * self._calls + COST_OF_A_SCORE * scores
        return padded >= SMALLEST_SHARE * batch * length and padded * self._of_a_token >= cost

    def learn(self, calls: int, masks: list[Tokens]) -> None:
        self._calls = calls
        pairs = sum(x.real.numel() * x.real.shape[1] for x in masks)
        self._scores_of_a_pair = sum(x.scores for x in masks) / pairs


def _matrices(model: nn.Module) -> list[Tensor]:
    layers = (x for x in model.modules() if not isinstance(x, nn.Embedding))
    return [x for layer in layers for x in layer.parameters(recurse=False) if x.dim() == 2]
