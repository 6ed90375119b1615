"""A program that imports the package while private names are gone or changed, and then uses it.

Each argument is one case, run in a fork: names joined by commas, each with "=" if it is to change.
The names come back after the import, as if torch had only renamed them for its own use.
"""

import copy
import os
import pkgutil
import sys
import traceback
import warnings
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch
import torch._dynamo
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

resolve = pkgutil.resolve_name


def take_away(name, stack):
    module, _, path = name.rstrip("=").partition(":")
    parent, _, last = path.rpartition(".")
    owner = resolve(f"{module}:{parent}")
    if name.endswith("="):
        stack.enter_context(patch.object(owner, last, lambda *_: None))
    elif isinstance(owner, type(sys)):
        stack.callback(setattr, owner, last, getattr(owner, last))
        delattr(owner, last)
    else:  # A type of C++ cannot be changed.
        before = pkgutil.resolve_name
        stack.enter_context(
            patch.object(pkgutil, "resolve_name", lambda x: before(x + "_gone" * (x == name)))
        )


def trained(model, function, x):
    model.zero_grad(), torch.manual_seed(1)
    y = function(given := x.clone().requires_grad_())
    y.sin().sum().backward()
    return y, given.grad


def torchs_layers(accelerate, names):
    model, x = nn.TransformerEncoderLayer(32, 2, 64, 0.3, batch_first=True), torch.randn(4, 64, 32)
    runs = [partial(checkpoint, model, use_reentrant=x) for x in (True, False)]
    expected = trained(model, model, x)
    with accelerate(model, skip_padding=len(names) > 1) as handle:
        for run in runs:
            assert_close(trained(model, run, x), expected, atol=0, rtol=0)
    return str(handle)


def our_layers():
    from fast_transformers.builders import TransformerEncoderBuilder
    from fast_transformers.models import LanguageModel

    sizes = {"n_layers": 1, "n_heads": 2, "query_dimensions": 8, "value_dimensions": 8}
    encoder = TransformerEncoderBuilder.from_kwargs(**sizes, causal=True).get()
    x = torch.randn(2, 5, 16)
    run = partial(checkpoint, encoder, use_reentrant=False)
    assert_close(trained(encoder, run, x), trained(encoder, encoder, x))
    model, text = LanguageModel(20, encoder).eval(), [1, 2, 3]
    for _ in range(4):
        text.append(int(model(torch.tensor([text]))[0, -1].argmax()))
    assert model.generate([text[:3]], 4)[0] == text[3:]


def bert(accelerate):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = BertConfig(vocab_size=9, num_hidden_layers=1, attn_implementation="eager", **sizes)
    plain, tokens = BertModel(config).eval(), torch.randint(9, (2, 5))
    handle = accelerate(model := copy.deepcopy(plain))
    assert_close(*(x(tokens, output_attentions=True).to_tuple() for x in (model, plain)))
    return str(handle)


def run_case(names):
    of_transformers = names[0].startswith("transformers")
    with ExitStack() as stack:
        for name in names:
            take_away(name, stack)
        from fast_transformers import accelerate

        if of_transformers:
            accelerate(resolve("transformers.activations:GELUActivation")())
    if of_transformers:
        report = bert(accelerate)
    else:
        report = torchs_layers(accelerate, names)
        our_layers()
    for name in names:
        assert name.rstrip("=").replace(":", ".").rpartition(".")[2] in report, report


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if any(case.startswith("transformers") for case in sys.argv[1:]):
        resolve("transformers:BertModel")
    failed = []
    for case in sys.argv[1:]:
        if not os.fork():
            try:
                run_case(case.split(","))
            except Exception:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        failed += [case] if os.wait()[1] else []
    sys.exit(f"Failed without {failed}" if failed else 0)
