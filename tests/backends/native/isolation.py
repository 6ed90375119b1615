"""Spoils some rows of a call, and checks that no other row notices. Any back end can run these."""

import torch
from oracles import leaves
from torch.utils._pytree import tree_map_only

from fast_transformers.functional import delta_attention, linear_attention, softmax_attention

SOFTMAX_RULES = {
    "full": {},
    "causal softmax": {"causal": True},
    "window with dropout": {"window": (9, 4), "dropout": 0.2},
}
SCAN_RULES = ["global", "causal", "decayed", "gated", "delta"]
RULES = [*SOFTMAX_RULES, *SCAN_RULES]
POISONS = (torch.nan, torch.inf, -3e38)
STATES = ("memory", "key_sum")


def outcome(function, tensors, spoiled, poison, ignored=False):
    """The results, then the gradients, with `poison` in the spoiled rows of every input.

    `spoiled(name)` marks those rows along the leading axes. The results' gradients get the poison
    too, or zeros if the loss has `ignored` those rows.
    """

    def filled(name, x, value):
        rows = spoiled(name).to(x.device)
        value = torch.tensor(value, device=x.device).to(x.dtype)
        if name == "log_decay":
            value = -value.abs()
        return torch.where(rows.view(*rows.shape, *[1] * (x.dim() - rows.dim())), value, x)

    inputs = {name: x if poison is None else filled(name, x, poison) for name, x in tensors.items()}
    inputs = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    torch.default_generator.manual_seed(1)
    results = dict(zip(("y", *STATES), leaves(function(**inputs)), strict=False))
    cotangents = [torch.randn_like(x) for x in results.values()]
    if ignored or poison is not None:
        value = 0.0 if ignored else poison
        cotangents = [filled(name, x, value) for name, x in zip(results, cotangents, strict=True)]
    found = torch.autograd.grad(
        list(results.values()), list(inputs.values()), cotangents, materialize_grads=True
    )
    seen = {("result", name): x for name, x in results.items()}
    seen |= {("gradient", name): x for name, x in zip(inputs, found, strict=True)}
    return {key: x.detach().cpu()[~spoiled(key[1])] for key, x in seen.items()}


def assert_isolated(function, tensors, spoiled, poisons=POISONS, ignored=False):
    clean = outcome(function, tensors, spoiled, None, ignored)
    assert all(x.isfinite().all() for x in clean.values())
    assert clean["result", "y"].any()
    for poison in poisons:
        got = outcome(function, tensors, spoiled, poison, ignored)
        changed = [key for key, x in got.items() if not torch.equal(x, clean[key])]
        assert not changed, f"{poison} reached {changed}"


def draw(rule, batch, length, states, dtype, device, **options):
    """A function of float tensors by name, and those tensors."""
    width, value_width = 2 * torch.randint(2, 12, (2,)).numpy()
    options = tree_map_only(torch.Tensor, lambda x: x.to(device), options)
    tensors = {
        "q": torch.randn(batch, length, 2, width).to(dtype),
        "k": torch.randn(batch, length, 1, width).to(dtype),
        "v": torch.randn(batch, length, 1, value_width).to(dtype),
    }
    if rule in SCAN_RULES:
        tensors["memory"] = torch.randn(states, 1, width, value_width)
        options["return_state"] = True
        if rule == "delta":
            tensors["beta"] = torch.rand(batch, length, 1)
        else:
            tensors["key_sum"] = torch.rand(states, 1, width)
    if rule in ("decayed", "gated", "delta"):
        tensors["log_decay"] = -0.1 * torch.rand(tensors["k"].shape[: 3 + (rule == "gated")])

    def function(memory=None, key_sum=None, **tensors):
        if rule in SOFTMAX_RULES:
            return softmax_attention(**tensors, **SOFTMAX_RULES[rule], **options)
        if rule == "delta":
            return delta_attention(**tensors, state=memory, normalize_qk=True, **options)
        causal = rule != "global"
        return linear_attention(**tensors, state=(memory, key_sum), causal=causal, **options)

    return function, {name: x.to(device) for name, x in tensors.items()}


def check_samples(rule, length, dtype, poisons=POISONS, device="cpu"):
    call = draw(rule, 3, length, 3, dtype, device)
    assert_isolated(*call, lambda name: torch.tensor([True, False, True]), poisons)


def check_packing(rule, lengths, dtype, poisons=POISONS, device="cpu"):
    """Every other sequence is spoiled."""
    lengths = torch.tensor(lengths)
    cu_seqlens = torch.cat([torch.tensor([0]), lengths.cumsum(0)])
    call = draw(rule, 1, int(lengths.sum()), len(lengths), dtype, device, cu_seqlens=cu_seqlens)
    sequences = torch.arange(len(lengths)) % 2 == 0
    tokens = sequences.repeat_interleave(lengths)[None]
    assert_isolated(*call, lambda name: sequences if name in STATES else tokens, poisons)


def real_tokens(length):
    """Padding on the right, on the left, and in holes."""
    positions = torch.arange(length)
    holes = (torch.rand(length) < 0.6) | (positions == 1)
    return torch.stack([positions < length * 0.7, positions >= length * 0.3 - 1, holes])


def padding_of(real):
    return lambda name: torch.zeros(len(real), dtype=torch.bool) if name in STATES else ~real


def check_padding(rule, length, dtype, poisons=POISONS, device="cpu"):
    real = real_tokens(length)
    call = draw(rule, 3, length, 3, dtype, device, key_mask=real)
    assert_isolated(*call, padding_of(real), poisons, ignored=True)
