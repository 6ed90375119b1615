"""A causal model's own loss, with our cross entropy in it. Its logits outweigh several layers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.loss.loss_utils import ForCausalLMLoss

from ..._support.names import names_in
from ..._support.torch_internals.modes import as_plain_tensors, is_watched
from ..._support.torch_internals.tensors import ordinary, recorded
from ...functional.cross_entropy import cross_entropies
from ..routes.limits import obstacle
from ..routes.route import Route

_FEWEST_LOGITS = 1 << 22  # Below this, memory is reused anyway.


def has_causal_loss(module: nn.Module) -> bool:
    return (
        type(module).__name__.endswith("ForCausalLM")
        and type(module).__module__.startswith("transformers.")
        and "loss_function" in names_in(type(module).forward)
    )


class CausalLoss(Route):
    """Marks the labels. The model pads and shifts them, and they bring us its cross entropy."""

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        labels = kwargs.get("labels")
        trains = type(labels) is Tensor and labels.is_cpu and torch.is_grad_enabled()
        if trains and self.module.loss_function is ForCausalLMLoss and not is_watched():
            kwargs["labels"] = kwargs["labels"].as_subclass(_Labels)
        return self.stock(*args, **kwargs)


class _Labels(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if (
            name in ("pad", "__getitem__", "contiguous", "view", "to")
            and args
            and type(args[0]) is cls
        ):
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        with as_plain_tensors():
            call = func if func is not functional.cross_entropy else _cross_entropy
            return call(*args, **kwargs or {})


def _cross_entropy(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    """torch keeps any unusual call, and any mistake, which it should report."""
    labels = labels.as_subclass(Tensor)
    if (
        not obstacle(logits, labels)
        and ordinary(logits, labels)
        and recorded(logits)
        and (logits.dim(), logits.dtype, labels.dtype) == (2, torch.float32, torch.int64)
        and labels.shape == logits.shape[:1]
        and logits.numel() >= _FEWEST_LOGITS
        and options["reduction"] in ("mean", "sum")
        and all(options[name] is None for name in ("weight", "size_average", "reduce"))
        and not options["label_smoothing"]
    ):
        counts = labels != options["ignore_index"]
        targets = labels.where(counts, 0)
        if ((targets >= 0) & (targets < logits.shape[1])).all():
            losses = cross_entropies(logits, targets)[counts]
            return losses.mean() if options["reduction"] == "mean" else losses.sum()
    return functional.cross_entropy(logits, labels, **options)
