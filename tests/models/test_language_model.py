import subprocess
import sys

import pytest
import torch
from models.helpers import PROMPTS, VOCABULARY, encoder, greedy, small_model
from torch import nn
from torch.testing import assert_close

from fast_transformers.attention_registry import AttentionRegistry
from fast_transformers.models import LanguageModel
from fast_transformers.transformers import TransformerEncoder
from fast_transformers.utils import to_recurrent

TYPES = [
    "conditional-full:causal-linear" if name == "conditional-full" else name
    for name in AttentionRegistry.keys
    if AttentionRegistry[name][0].__module__.startswith("fast_transformers.")
]
LEAKY = "linear", "clustered", "improved-clustered", "causal-improved-clustered", "reformer"


@pytest.mark.parametrize("attention", [name for name in TYPES if name not in LEAKY])
def test_no_type_sees_the_future_and_each_generates_what_it_predicts(attention):
    model = small_model(attention, rotary=True)
    tokens = torch.randint(VOCABULARY, (2, 12))
    tokens[1, :6] = tokens[0, :6]
    assert_close(*model(tokens)[:, :6])
    assert model.generate(PROMPTS, 4) == [greedy(model, prompt, 4) for prompt in PROMPTS]


@pytest.mark.parametrize("attention", [*LEAKY, "conditional-full:linear"])
def test_a_type_that_would_see_the_future_is_refused(attention):
    with pytest.raises(ValueError, match=r"layers\.1 has \w+, which lets later tokens"):
        small_model(["full", attention])
    model = small_model()
    model.encoder = encoder(attention)
    with pytest.raises(ValueError, match="lets later tokens"):
        model(torch.tensor([[1, 2]]))


class Pooling(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.pool = pool

    def forward(self, x, attn_mask, length_mask):
        return x + self.pool(x)


def test_layers_of_ones_own_are_tried():
    with pytest.raises(ValueError, match="even under a causal mask"):
        LanguageModel(9, TransformerEncoder([Pooling(lambda x: x.mean(1, True))]), d_model=4)
    causal = TransformerEncoder([Pooling(lambda x: x.cumsum(1))])
    with pytest.raises(ValueError, match="d_model is missing"):
        LanguageModel(9, causal)
    model = LanguageModel(9, causal, d_model=4)
    assert model.generate([[1, 2]], 3) == [greedy(model, [1, 2], 3)]
    assert model.training and causal.layers[0].training


def test_other_stacks_are_refused():
    with pytest.raises(TypeError, match="must be a TransformerEncoder"):
        LanguageModel(9, to_recurrent(encoder()))


def test_packed_and_padded_equal_separate_in_logits_and_gradients():
    model = small_model(rotary=True, tie_embeddings=True)
    rows = list(map(torch.tensor, PROMPTS))
    padded = nn.utils.rnn.pad_sequence(rows, True, -100, "left")
    results = [
        (logits, torch.autograd.grad(logits.square().mean(), [*model.parameters()]))
        for logits in (
            torch.cat([model(row[None])[0] for row in rows]),
            model(torch.cat(rows)[None], cu_seqlens=torch.tensor([0, 9, 10, 14]))[0],
            model(padded, padded >= 0)[padded >= 0],
        )
    ]
    assert_close(results[1], results[0])
    assert_close(results[2], results[0])


def test_the_ends_follow_the_encoder():
    model = LanguageModel(VOCABULARY, encoder(model_dimensions=6).double(), True)
    assert model.head.weight is model.embedding.weight
    logits = model(torch.tensor([[1, 2]], dtype=torch.uint8))
    assert logits.shape == (1, 2, VOCABULARY) and logits.dtype == torch.float64


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([[VOCABULARY]], "outside the vocabulary, which is 0 to 49"),
        ([[-1]], "outside the vocabulary"),
        ([1, 2], r"tokens is \(2,\)"),
        ([[1.0]], "torch.float32, but must be"),
    ],
)
def test_bad_tokens(tokens, message):
    with pytest.raises(ValueError, match=message):
        small_model()(torch.tensor(tokens))


@pytest.mark.slow
def test_it_compiles_into_one_graph():
    model, tokens = small_model(), torch.tensor([PROMPTS[0]])
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(tokens), model(tokens))


def test_importing_needs_none_of_hugging_faces_libraries():
    code = "import sys, fast_transformers.models; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"transformers", "safetensors", "huggingface_hub", "tokenizers"} & {*imported}
