"""Rows and packed sequences do not touch, and positions mean packing just where sdpa says so."""

import pickle

import pytest
import torch
from integrations.huggingface.tiny import (
    CAUSAL,
    assert_close,
    assert_same_logits,
    batch,
    build,
    switched,
)

from fast_transformers import accelerate
from fast_transformers.integrations.huggingface import use_attention, use_native_delta

RESTART = [0, 1, 2, 3, 0, 1, 2, 3, 4, 5]
POSITIONS = {
    "restart": [RESTART, list(range(10))],
    "one row for all": [RESTART],
    "restart at two": [[2, 3, 4, 5, 2, 3, 4, 5, 6, 7]],
    "jump": [[0, 1, 2, 7, 8, 9, 10, 20, 21, 22]],
    "repeat": [[0, 0, 0, 1, 2, 3, 3, 4, 5, 6]],
    "constant": [[0] * 10],
    "late start": [list(range(5, 15))],
}
BIDIRECTIONAL = {
    "linear": {},
    "clustered": {"clusters": 2},
    "improved-clustered": {"clusters": 2, "topk": 2},
}
TYPES = CAUSAL | BIDIRECTIONAL | {"causal-improved-clustered": {"clusters": 2, "topk": 2}}
TYPES["reformer"] = {"chunk_size": 4}


def llama(name):
    return switched(build("llama", is_causal=name not in BIDIRECTIONAL), name, **TYPES[name])


def logits(model, *args, **kwargs):
    torch.manual_seed(0)
    return model(*args, **kwargs).logits


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "bert", "modernbert"])
@torch.no_grad()
def test_positions_mean_what_they_do_for_sdpa(family, positions):
    model, tokens = build(family), batch()["input_ids"]
    models = model, switched(model), switched(model, "exact-topk", topk=10)
    for mask in None, torch.ones_like(tokens), batch("right")["attention_mask"]:
        real = torch.ones_like(tokens).bool() if mask is None else mask.bool()
        for use_cache in False, True:
            call = {"position_ids": torch.tensor(POSITIONS[positions]), "use_cache": use_cache}
            stock, *ours = (one(tokens, attention_mask=mask, **call).logits[real] for one in models)
            assert_close(ours, [stock, stock])


@pytest.mark.parametrize("signal", ["restart", "restart at two", "jump", "cu_seq_lens"])
@pytest.mark.parametrize(
    ("family", "name"),
    [*(("llama", name) for name in CAUSAL), ("gpt2", "full"), ("mistral", "full")],
)
def test_packed_sequences_stay_apart(family, name, signal):
    model = switched(build(family), name, **CAUSAL[name])
    tokens, lengths = batch()["input_ids"], [6, 1, 3, 2, 8]
    firsts = {"restart at two": [2] * 5, "jump": [0, 8, 12, 0, 5]}.get(signal, [0] * 5)
    positions = torch.cat([torch.arange(n) + i for n, i in zip(lengths, firsts, strict=True)])
    packing = {"use_cache": False}
    if signal == "cu_seq_lens":
        limits = torch.tensor([0, *lengths]).cumsum(0)
        packing = {"cu_seq_lens_q": limits, "cu_seq_lens_k": limits}
    pieces = zip(*(x.reshape(1, -1).split(lengths, 1) for x in (tokens, positions)), strict=True)
    apart = torch.cat([model(piece, position_ids=at).logits for piece, at in pieces], 1)
    together = model(tokens, position_ids=positions.view(2, 10), **packing).logits
    assert_close(together.flatten(0, 1), apart[0])


@pytest.mark.filterwarnings("ignore:.*not strictly causal")
@pytest.mark.parametrize("name", TYPES)
def test_a_packed_sequence_leaves_the_next(name):
    model, tokens, limits = llama(name), batch(length=20)["input_ids"], torch.tensor([0, 8, 20])
    tokens[1, 8:] = tokens[0, 8:]
    assert_close(*(logits(model, row, cu_seq_lens_q=limits)[:, 8:] for row in tokens.split(1)))


@pytest.mark.filterwarnings("ignore:.*not strictly causal")
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("name", TYPES)
def test_padding_of_one_row_leaves_the_other(name, use_cache):
    model, tokens = llama(name), batch()["input_ids"]
    call = {"position_ids": torch.tensor(POSITIONS["restart"]), "use_cache": use_cache}
    whole, left, right = (
        logits(model, tokens, batch(side)["attention_mask"], **call)[0]
        for side in (None, "left", "right")
    )
    assert_close([left, right], [whole, whole])


@pytest.mark.filterwarnings("ignore:.*not strictly causal")
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", TYPES)
def test_nan_in_padding_reaches_no_token(name, side):
    model, real, x = llama(name), batch(side)["attention_mask"].bool(), torch.randn(2, 10, 32)
    inputs = x, x.where(real[..., None], torch.nan)
    assert_close(*(logits(model, None, real, inputs_embeds=one)[real] for one in inputs))


@pytest.mark.parametrize("name", [*BIDIRECTIONAL, "reformer"])
def test_padding_reaches_no_token_in_the_encoder_of_a_translator(name):
    encoder, inputs = switched(build("bart").encoder, name, **TYPES[name]), batch("right")
    results = []
    for filler in 1, 2:
        inputs["input_ids"][1, -3:] = filler
        torch.manual_seed(0)
        results.append(encoder(**inputs).last_hidden_state[1, :-3])
    assert_close(*results)


@pytest.fixture(
    params=[
        *((family, "delta") for family in ("qwen3_5", "qwen3_next", "olmo_hybrid")),
        ("qwen3_5", "attention"),
        ("qwen3_5", "accelerate"),
    ],
    ids="-".join,
)
def hybrids(request):
    """A stock model with delta layers, and one that we changed."""
    family, change = request.param
    stock, ours = build(family), build(family)
    ours.load_state_dict(stock.state_dict())
    if change == "attention":
        yield stock, use_attention(ours, "full")
    else:
        with (use_native_delta if change == "delta" else accelerate)(ours):
            yield stock, ours


SEQUENCE = torch.tensor([[0, 0, 0, 0, 1, 2, 2, 2, 2, 2], [0, 0, 1, 1, 1, 1, 1, 1, 1, 1]])
LIMITS = torch.tensor([0, 4, 5, 10, 12, 20])
PLACES = torch.cat([torch.arange(n) for n in LIMITS.diff()]).view(2, 10)
BLOCKS = (SEQUENCE[:, None, :, None] == SEQUENCE[:, None, None, :]).tril()
PACKINGS = [
    {"position_ids": PLACES, "use_cache": False},
    {"cu_seq_lens_q": LIMITS, "cu_seq_lens_k": LIMITS},
    {"cu_seq_lens_q": LIMITS, "position_ids": PLACES, "attention_mask": torch.ones(2, 10)},
    {"seq_idx": SEQUENCE},
    {"attention_mask": BLOCKS},
    {"attention_mask": torch.where(BLOCKS, 0, -torch.inf)},
]


def test_delta_layers_keep_packed_sequences_apart(hybrids):
    (stock, ours), tokens = hybrids, batch()["input_ids"]

    def with_gradients(model, logits):
        return logits, torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    pieces = tokens.view(1, -1).split(LIMITS.diff().tolist(), 1)
    apart = torch.cat([stock(piece, use_cache=False).logits for piece in pieces], 1)
    expected = with_gradients(stock, apart.view(2, 10, -1))
    for packing in PACKINGS:
        assert_close(with_gradients(ours, ours(tokens, **packing).logits), expected)
    ours.train().activation_checkpointing_enable()
    assert_close(with_gradients(ours, ours(tokens, None, PLACES).logits), expected)


def test_nan_stays_in_its_packed_sequence_in_a_delta_layer(hybrids):
    layer, x = hybrids[1].model.layers[0].linear_attn, torch.randn(2, 10, 32)
    others = SEQUENCE != 1
    spoilt = x.where(others[..., None], torch.nan)
    assert_close(layer(spoilt, cu_seq_lens_q=LIMITS)[others], layer(x, seq_idx=SEQUENCE)[others])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"use_cache": True}, "use_cache=False"),
        ({"attention_mask": PLACES != 7}, "has padding"),
        ({"position_ids": torch.arange(10)[None]}, "must start anew"),
        ({"seq_idx": SEQUENCE[:, 1:]}, "seq_idx is"),
    ],
)
def test_packing_that_attention_would_miss_is_refused(call, message):
    with use_native_delta(model := build("qwen3_5")), pytest.raises(ValueError, match=message):
        model(batch()["input_ids"], **{"seq_idx": SEQUENCE} | call)


def test_a_hybrid_whose_attention_chooses_its_own_keys_refuses_packing():
    model = build("qwen3_5")
    model.config.layer_types = ["linear_attention", "indexed_attention"]  # As in Qwen4.
    with accelerate(model), pytest.raises(ValueError, match="packed sequences"):
        model(batch()["input_ids"], seq_idx=SEQUENCE)


def unseparable():
    """A hybrid with a convolution that our kernels do not run."""
    model = build("lfm2")
    model.model.unknown = torch.nn.Conv1d(1, 1, 2)
    return model


def test_other_recurrent_layers_refuse_packing():
    model, tokens = switched(unseparable()), batch()["input_ids"]
    for packing in PACKINGS:
        with pytest.raises(ValueError, match="packed sequences"):
            model(tokens, **packing)


def test_delta_layers_take_what_is_no_packing(hybrids):
    tokens, restart = batch()["input_ids"], torch.tensor([RESTART])
    for call in (
        {"position_ids": restart, "use_cache": True},
        {"position_ids": restart, "use_cache": False, "attention_mask": torch.ones_like(tokens)},
        {"position_ids": torch.tensor(POSITIONS["late start"]), "use_cache": False},
        {"attention_mask": torch.ones(2, 1, 10, 10).bool().tril()},
    ):
        assert_close(*(model(tokens, **call).logits for model in hybrids))


@pytest.mark.parametrize("side", ["left", "right"])
def test_nan_in_padding_stays_out_of_delta_layers(hybrids, side):
    mask, x = batch(side)["attention_mask"].bool(), torch.randn(2, 10, 32)
    stock, ours = (model.model.layers[0].linear_attn for model in hybrids)
    output = ours(x.where(mask[..., None], torch.nan), attention_mask=mask)
    assert_close(output[0], stock(x[:1])[0])
    assert_close(output[1, mask[1]], stock(x[1:, mask[1]])[0])


class Smoothing(torch.nn.Module):
    def forward(self, x):
        return torch.conv1d(x.mT, x.new_ones(x.shape[2], 1, 3), padding=1, groups=x.shape[2]).mT


def test_a_convolution_that_is_no_layer_refuses_packing_too():
    model = build("qwen3_5")
    model.model.layers[0].mlp = Smoothing()
    with pytest.raises(ValueError, match="position_ids"):
        switched(model)(batch()["input_ids"], position_ids=torch.tensor([RESTART]), use_cache=False)


def test_the_refusal_lasts_as_long_as_the_switch():
    model, tokens = unseparable(), batch()["input_ids"]
    packing = {"position_ids": torch.tensor([RESTART]), "use_cache": False}
    ours = pickle.loads(pickle.dumps(switched(model)))
    with pytest.raises(ValueError, match="position_ids"):
        ours(tokens, **packing)
    ours.set_attn_implementation("sdpa")
    assert_close(ours(tokens, **packing).logits, model(tokens, **packing).logits)


def test_recurrent_layers_that_get_no_mask_refuse_padding_on_the_left():
    model = build("recurrent_gemma")
    ours = switched(model)
    assert_same_logits(ours, model, batch("right"))
    with pytest.raises(ValueError, match="Pad on the right"):
        ours(**batch("left"))


def test_a_compiled_hybrid_refuses_in_one_graph():
    model, tokens = unseparable(), batch()["input_ids"]
    ours = torch.compile(switched(model).model, backend="eager", fullgraph=True)
    plain = ours(tokens, None, torch.arange(10)[None], use_cache=False)
    assert_close(plain[0], model.model(tokens)[0])
    assert_close(ours(**(padded := batch("left")))[0][:, 3:], model.model(**padded)[0][:, 3:])
    with pytest.raises(RuntimeError, match="packed sequences"):
        ours(tokens, None, torch.tensor([RESTART]), use_cache=False)


@pytest.mark.parametrize("sign", ["position_ids", "cu_seq_lens_q"])
def test_compiled_delta_layers_keep_packed_sequences_apart(sign):
    model, tokens = build("qwen3_5").model, batch()["input_ids"][:1]
    marks = {
        "position_ids": torch.arange(5).repeat(1, 2),
        "cu_seq_lens_q": torch.tensor([0, 5, 10]),
    }
    expected = model(tokens.view(2, 5))[0].flatten(0, 1)
    with accelerate(model):
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        assert_close(compiled(tokens, use_cache=False, **{sign: marks[sign]})[0][0], expected)
