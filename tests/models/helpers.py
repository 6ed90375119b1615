import torch

from fast_transformers.builders import TransformerEncoderBuilder
from fast_transformers.models import LanguageModel

VOCABULARY = 50
PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6, 5], [7], [2, 7, 1, 8]]
HYBRID = ["gated-deltanet", "full"]


def encoder(attention_type=HYBRID, **options):
    sizes = {"n_layers": 2, "n_heads": 2, "query_dimensions": 8, "value_dimensions": 8}
    sizes |= {"feed_forward_dimensions": 24, "local_context": 5, "clusters": 2, "topk": 3}
    return TransformerEncoderBuilder.from_kwargs(
        attention_type=attention_type, **sizes | options
    ).get()


def small_model(attention_type=HYBRID, tie_embeddings=False, **options):
    return LanguageModel(VOCABULARY, encoder(attention_type, **options), tie_embeddings).eval()


@torch.no_grad()
def greedy(logits_of, prompt, count):
    """Reads the whole text again for each token."""
    text = list(prompt)
    for _ in range(count):
        text.append(int(logits_of(torch.tensor([text]))[0, -1].argmax()))
    return text[len(prompt) :]
