"""A drawn call, and its comparison with the float64 oracle."""

from collections.abc import Callable
from dataclasses import dataclass, field

import oracles
import torch
from backends.native.harness import KERNELS, guarded, running_on


def _map_floats(arguments, change):
    """The arguments, with change(name, x) for each float tensor. A pair is state0 and state1."""

    def visit(name, value):
        if name == "state" and isinstance(value, tuple):
            return tuple(visit(f"state{index}", part) for index, part in enumerate(value))
        is_float = torch.is_tensor(value) and value.is_floating_point()
        return change(name, value) if is_float and name not in oracles.CONSTANTS else value

    return {name: visit(name, value) for name, value in arguments.items()}


def _describe(value):
    if torch.is_tensor(value):
        if value.dim() == 1 and not value.is_floating_point():
            return f"{value.tolist()}"
        return f"{value.dtype} {tuple(value.shape)}, strides {value.stride()}"
    return " and ".join(map(_describe, value)) if isinstance(value, tuple) else repr(value)


@dataclass
class Case:
    function: Callable
    oracle: Callable
    arguments: dict
    threads: int
    cotangents: list  # One per result; None if the loss ignores it.
    frozen: set = field(default_factory=set)  # The inputs that need no gradient.

    def _repr_pretty_(self, printer, cycle):
        """How Hypothesis shows a failing case."""
        shown = self.arguments | {"cotangents": tuple(self.cotangents)}
        lines = [f"{name}: {_describe(x)}" for name, x in shown.items() if x is not None]
        printer.text("\n".join([f"{self.threads} threads, frozen {sorted(self.frozen)}", *lines]))

    def evaluate(self, function, dtype=None):
        """The results and the gradients, by name."""
        inputs = {}

        def track(name, x):
            x = x.detach().to(dtype or x.dtype)
            return x if name in self.frozen else inputs.setdefault(name, x.requires_grad_())

        torch.default_generator.manual_seed(0)
        results = oracles.leaves(function(**_map_floats(self.arguments, track)))
        found = {f"result {index}": x.detach() for index, x in enumerate(results)}
        pairs = [
            (x, cotangent.to(x.dtype))
            for x, cotangent in zip(results, self.cotangents, strict=True)
            if cotangent is not None and x.requires_grad
        ]
        gradients = [torch.zeros_like(x) for x in inputs.values()]
        if pairs:
            outputs, cotangents = zip(*pairs, strict=True)
            gradients = torch.autograd.grad(
                outputs, list(inputs.values()), cotangents, materialize_grads=True
            )
        return found | {f"d{name}": x for name, x in zip(inputs, gradients, strict=True)}

    def infer(self):
        """The results without autograd, which takes a shorter way to the kernels."""
        torch.default_generator.manual_seed(0)
        results = oracles.leaves(self.function(**self.arguments))
        return {f"result {index}": x for index, x in enumerate(results)}

    def cancelling_terms(self, output):
        """The size of the terms that cancel in the gradients of normalised weights, by input.

        A score's gradient is weight · (dy·v − dy·y), and a kernel has only the rounded y. So in 16
        bits its error follows the size of dy·y, even where the difference is 0.
        """
        q, mask, dy = self.arguments["q"], self.arguments.get("mask"), self.cotangents[0]
        normalized = self.arguments.get("normalize", "beta" not in self.arguments)
        if q.dtype == torch.float32 or not normalized or dy is None or not output.numel():
            return {}
        size = (dy * output).norm(dim=3).max().item()
        sizes = dict.fromkeys(("dq", "dk"), size * 3 / max(q.shape[3], 1) ** 0.5)
        if mask is not None and mask.numel():
            queries_per_row = q.shape[:3].numel() / mask.shape[:-1].numel()
            sizes["dmask"] = size * (queries_per_row**0.5 if mask.shape[-1] == 1 else 1)
        return sizes

    def check(self):
        expected = self.evaluate(self.oracle, torch.float64)
        dtype, floors = self.arguments["q"].dtype, self.cancelling_terms(expected["result 0"])
        for kernels in KERNELS:
            with running_on(kernels, self.threads), guarded() as ran:
                runs = self.evaluate(self.function), self.infer()
            if expected["result 0"].numel():
                assert bool(ran) == (kernels != "portable"), f"{ran} ran on {kernels}"
            for found in runs:
                assert found["result 0"].dtype == dtype
                assert found["result 0"].is_contiguous()
                for name, got in found.items():
                    label = f"{name} on {kernels}"
                    assert_close(got, expected[name], dtype, floors.get(name, 0), label)


def assert_close(got, want, dtype, floor, label):
    """The project's tolerance for `dtype`, or for the result's own if that is coarser."""
    assert got.shape == want.shape, label
    if want.numel():
        tolerance = max(oracles.TOLERANCES[dtype], oracles.TOLERANCES[got.dtype])
        limit = tolerance * max(1.0, floor, want.abs().max().item())
        error = (got.double() - want).abs().max().item()
        assert error <= limit, f"{label} is off by {error:.3g}; the limit is {limit:.3g}"
