"""Writes format_3.pt.xz. Run it with commit 2d52a8d installed, and never with a later one:

    PYTHONPATH=tests python tests/conformance/make_format_3.py

It has most cases of make_format_2.py, and those for what that release added.
"""

import lzma
import tempfile
import zlib
from functools import partial
from pathlib import Path

import torch
import transformers
from conformance import make_format_2 as second
from conformance import make_released_models as first
from conformance import saved_format_2 as older
from conformance import saved_format_3 as calls
from conformance import saved_models as saved
from conformance.make_format_2 import shaken
from conformance.make_released_models import MODERN, build
from torch import nn

from fast_transformers import accelerate, quantize, swap_attention
from fast_transformers.functional.int8 import cache_rows
from fast_transformers.models import LanguageModel
from fast_transformers.utils import to_recurrent

STEPPING = "full", "local", "causal-linear", "delta", "retention", "block-sparse", *second.MIXERS
# Wide enough for int8 to gain.
WIDE = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
WIDE |= {"num_hidden_layers": 1, "vocab_size": 16, "bos_token_id": 0, "eos_token_id": 2}


def in_int8(model, **options):
    assert quantize(model, **options).bytes_saved
    return model


def theirs(family, kind=transformers.AutoModelForCausalLM, **fields):
    return shaken(kind.from_config(transformers.AutoConfig.for_model(family, **WIDE | fields)))


def files_of(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def language_model(tied):
    stack = build(query_dimensions=16, value_dimensions=16, feed_forward_dimensions=32, **MODERN)
    return shaken(LanguageModel(16, stack, tie_embeddings=tied))


def int8_language_models():
    with tempfile.TemporaryDirectory() as folder:
        theirs("llama", tie_word_embeddings=True).save_pretrained(folder)
        llama = LanguageModel.from_pretrained(folder, quantize=True)
    for name, model in ("llama", llama), ("untied", in_int8(language_model(False))):
        model.generate(calls.TOKENS, 3)
        yield f"int8 folder {name}", partial(calls.int8_folder, files_of(model))
        yield f"int8 language model {name}", partial(calls.with_ties, older.generated, model)
    state = in_int8(language_model(True)).state_dict()
    load = calls.int8_state_dict
    yield "int8 state_dict", partial(load, older.logits, language_model(True), state)
    twin = to_recurrent(llama.encoder)
    yield "int8 twin", partial(calls.next_step, twin, twin.prefill(calls.WIDE[..., :32])[1], 32)


def int8_models():
    layer = nn.TransformerEncoderLayer(64, 2, 16, batch_first=True)
    layer.self_attn.in_proj_weight.data.copy_(torch.eye(64).repeat(3, 1))  # It compresses.
    layer.self_attn.out_proj.weight.data.copy_(torch.eye(64))
    model = in_int8(nn.TransformerEncoder(layer, 1).eval())
    yield "int8 torch", partial(calls.with_ties, calls.on_wide, model)
    gpt2 = partial(theirs, "gpt2", n_inner=32, n_positions=8)
    yield "int8 gpt2", partial(calls.with_ties, calls.logits, model := in_int8(gpt2()))
    state = model.state_dict()
    yield "int8 state_dict gpt2", partial(calls.int8_state_dict, calls.logits, gpt2(), state)
    bert = partial(theirs, "bert", transformers.AutoModel, max_position_embeddings=40)
    yield "int8 bert", partial(calls.real_states, in_int8(bert(), skip_padding=True))
    model = bert(hidden_size=8, intermediate_size=8)
    accelerate(model, skip_padding=True)
    calls.real_states(model)
    yield "accelerated bert with skip_padding", partial(calls.real_states, model)


def states_and_swaps():
    twin = to_recurrent(shaken(build(query_dimensions=4, value_dimensions=4, **MODERN)))
    state = twin.prefill(calls.WIDE[:, :0, :8])[1]
    state[0][:2] = map(cache_rows, state[0][:2])
    state = twin.prefill(calls.WIDE[..., :8], state)[1]
    assert state[0][0].dtype is torch.int8
    yield "int8 cache", partial(calls.next_step, twin, state, 8)
    for name in STEPPING:
        twin = to_recurrent(shaken(build(attention_type=name)))
        yield f"state {name}", partial(calls.next_step, twin, twin.prefill(saved.X)[1], 4)
    model = shaken(swap_attention(LanguageModel(8, build(**MODERN)), "gla"))
    yield "swapped", partial(older.generated, model)
    yield "folder swapped", partial(older.from_folder, LanguageModel, files_of(model))


if __name__ == "__main__":
    torch.manual_seed(0)
    cases = {}
    groups = first.models, second.stacks, second.folders_and_pickles, second.changed_in_place
    for group in *groups, int8_language_models, int8_models, states_and_swaps:
        with torch.no_grad():
            for name, case in group():
                file = saved.dump(case)
                torch.manual_seed(0)
                cases[name] = zlib.decompress(file), saved.load(file)()
    with lzma.open(Path(__file__).with_name("format_3.pt.xz"), "wb") as file:
        torch.save(cases, file)
