"""LanguageModel with each family of decoders, beside transformers."""

import copy
import pickle

import pytest
import torch
import transformers
from families.drawn import LANGUAGE_MODELS, POSITIONS, draw
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from fast_transformers import quantize, swap_attention
from fast_transformers.cli import main
from fast_transformers.models import LanguageModel, PromptCache, _readers

NEW = ["mistral", "gpt2", "gemma3_text"]


def loaded(folder, family, seed=1, **changes):
    theirs, inputs = draw(family, seed, **changes)
    theirs.save_pretrained(folder)
    real = inputs["attention_mask"].bool()
    prompts = [row[kept].tolist() for row, kept in zip(inputs["input_ids"], real, strict=True)]
    return LanguageModel.from_pretrained(folder), theirs, inputs, prompts


@torch.no_grad()
def greedy(logits_of, prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(int(logits_of(torch.tensor([text]))[0, -1].argmax()))
    return text[len(prompt) :]


def close(ours, theirs):
    assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", LANGUAGE_MODELS)
def test_logits_tokens_and_both_ways_back(tmp_path, family, seed):
    ours, theirs, inputs, prompts = loaded(tmp_path, family, seed)
    tokens, real = inputs["input_ids"], inputs["attention_mask"].bool()
    with torch.no_grad():
        expected = torch.cat([theirs(torch.tensor([x])).logits[0] for x in prompts])
        close(ours(tokens, real)[real], expected)
        boundaries = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
        close(ours(tokens[real][None], cu_seqlens=boundaries)[0], expected)
    new = [greedy(lambda x: theirs(x).logits, prompt, 5) for prompt in prompts]
    assert ours.generate(prompts, 5) == new

    ours.save_pretrained(tmp_path / "ours")
    again = LanguageModel.from_pretrained(tmp_path / "ours")
    assert torch.equal(again(tokens), ours(tokens)) and again._decoding().twin is not None
    again.save_pretrained(tmp_path / "back", format="transformers")
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    assert_close(back.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)
    close(back(tokens).logits, theirs(tokens).logits)


@pytest.mark.parametrize("family", NEW)
def test_the_loss_and_its_gradient(tmp_path, family):
    ours, theirs, inputs, _ = loaded(tmp_path, family)
    tokens = inputs["input_ids"]
    found, expected = ours.loss(tokens), theirs(tokens, labels=tokens).loss
    close(found, expected)
    (found + expected).backward()
    close(ours.embedding.weight.grad, theirs.get_input_embeddings().weight.grad)
    assert all(x.grad is not None for x in ours.parameters())


@pytest.mark.parametrize("in_int8", [False, True])
@pytest.mark.parametrize("family", NEW)
def test_steps_are_replayed_and_a_cache_goes_on(tmp_path, monkeypatch, family, in_int8):
    sizes = {"n_embd": 64} if family == "gpt2" else {"hidden_size": 64}
    floats, _, inputs, prompts = loaded(tmp_path, family, **sizes)
    model = LanguageModel.from_pretrained(tmp_path, quantize=in_int8)
    if in_int8:
        quantize(rounded := copy.deepcopy(floats))
        assert_close(model.state_dict(), rounded.state_dict(), atol=0, rtol=0)
        exact = floats(inputs["input_ids"])
        assert 0 < (model(inputs["input_ids"]) - exact).norm() < 0.1 * exact.norm()
        model.save_pretrained(tmp_path / "ours")
        model = LanguageModel.from_pretrained(tmp_path / "ours")
    calls, step, cache = [], _readers._step, PromptCache()
    monkeypatch.setattr(_readers, "_step", lambda *args: calls.append(1) or step(*args))
    (first,) = model.generate(prompts[:1], 20, cache=cache)
    assert first == greedy(model, prompts[0], 20) and len(calls) <= 4
    for later in [*prompts[0], *first, 5, 6], [*prompts[0][:6], 7]:
        assert model.generate([later], 4, cache=cache) == [greedy(model, later, 4)]
    assert [len(x) for x in model.generate(prompts, 3, cache_dtype=torch.int8)] == [3, 3, 3]


@pytest.mark.parametrize("family", NEW)
def test_a_swap_keeps_the_scale_and_the_positions(tmp_path, family):
    changes = {"sliding_window": None} if family == "mistral" else {}
    model, _, inputs, prompts = loaded(tmp_path, family, **changes)
    before = model(inputs["input_ids"])
    close(swap_attention(model, "local", local_context=64)(inputs["input_ids"]), before)
    swap_attention(model, "delta", layers=[0], softmax_temp=None)
    assert model.generate(prompts, 4) == [greedy(model, x, 4) for x in prompts]
    with pytest.raises(ValueError, match=r"layers\.0\.attention\.inner_attention is a Delta"):
        model.save_pretrained(tmp_path / "back", format="transformers")


@pytest.mark.parametrize("family", NEW)
@torch.no_grad()
def test_bfloat16_and_pickles(tmp_path, family):
    ours, theirs, inputs, prompts = loaded(tmp_path, family)
    tokens = inputs["input_ids"]
    exact, again = theirs(tokens).logits, pickle.loads(pickle.dumps(ours))
    assert again.generate(prompts, 3) == ours.generate(prompts, 3)
    assert again._decoding().twin is not None
    halved = LanguageModel.from_pretrained(tmp_path, torch.bfloat16)(tokens)
    their_error = (theirs.bfloat16()(tokens).logits - exact).norm()
    assert halved.dtype is torch.bfloat16 and (halved - exact).norm() < 2 * their_error


@pytest.mark.slow
@pytest.mark.parametrize("family", NEW)
@torch.no_grad()
def test_it_compiles_whole(tmp_path, family):
    ours, theirs, inputs, _ = loaded(tmp_path, family)
    tokens = inputs["input_ids"]
    close(torch.compile(ours, backend="eager", fullgraph=True)(tokens), theirs(tokens).logits)


@pytest.mark.parametrize("is_hooked", [False, True])
def test_the_last_learned_position(tmp_path, is_hooked):
    model, *_ = loaded(tmp_path, "gpt2")
    if is_hooked:
        model.register_forward_hook(lambda *_: None)
    prompt, error = list(range(POSITIONS // 2)) * 2, f"longer than {POSITIONS} tokens"
    prompt, fitting = prompt[:-2], greedy(model, prompt[:-2], 3)
    assert model.generate([prompt], 3) == [fitting]
    with pytest.raises(ValueError, match=f"{error}.*max_new_tokens=3"):
        model.generate([prompt], 4)
    steps = model.stream([prompt], 9)
    assert [next(steps)[0] for _ in fitting] == fitting
    for call in steps.__next__, lambda: model(torch.tensor([prompt * 2])):
        with pytest.raises(ValueError, match=error):
            call()
    # A text that has stopped does not hold up the others, and padding takes up no position.
    short = next(x for x in range(9) if fitting[0] not in greedy(model, [x], 6))
    found = model.generate([prompt, [short]], 6, stop_tokens=fitting[:1])
    assert found == [fitting[:1], greedy(model, [short], 6)]
    padded = torch.tensor([[*prompt, 1, 2, 0, 0, 0]])
    real = torch.arange(POSITIONS + 3)[None] < POSITIONS
    close(model(padded, real)[real], model(padded[:, :POSITIONS])[0])


def test_the_commands_end_at_the_last_position(tmp_path, capsys):
    loaded(tmp_path, "gpt2", vocab_size=256, eos_token_id=None)
    assert not main(["generate", str(tmp_path), "x" * (POSITIONS - 4)])
    assert "generated: 5 tokens" in capsys.readouterr().err
    (text := tmp_path / "text.txt").write_text("y" * 3 * POSITIONS)
    assert not main(["perplexity", str(tmp_path), str(text)])
    for command in ["generate", text.read_text()], ["perplexity", str(text), "--context", "200"]:
        assert main([command[0], str(tmp_path), *command[1:]])
        assert f"longer than {POSITIONS} tokens" in capsys.readouterr().err


def test_gpt2_as_it_was_first_published(tmp_path):
    ours, _, inputs, _ = loaded(tmp_path, "gpt2", tie_word_embeddings=True)
    path = tmp_path / "model.safetensors"
    weights = {name.removeprefix("transformer."): x.clone() for name, x in load_file(path).items()}
    save_file(weights | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, path)
    tokens = inputs["input_ids"]
    assert torch.equal(LanguageModel.from_pretrained(tmp_path)(tokens), ours(tokens))


def test_the_text_model_of_gemma_3_with_vision(tmp_path):
    text, inputs = draw("gemma3_text", 0)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text.config, vision_config=vision, mm_tokens_per_image=4
    )
    theirs, tokens = transformers.Gemma3ForConditionalGeneration(config).eval(), inputs["input_ids"]
    theirs.save_pretrained(tmp_path)
    close(LanguageModel.from_pretrained(tmp_path)(tokens), theirs(tokens).logits)


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("gemma3_text", "final_logit_softcapping", 30.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "activation_function", "mish"),
        ("mistral", "layer_types", ["full_attention"] * 2),
    ],
)
def test_what_is_not_implemented_is_refused(tmp_path, family, field, value):
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, **{field: value})
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=field):
        LanguageModel.from_pretrained(tmp_path)


@pytest.mark.pretrained
def test_distilgpt2():
    name = "distilbert/distilgpt2"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("Once upon a time, there")[
        "input_ids"
    ]
    ours, tokens = LanguageModel.from_pretrained(name), torch.tensor([prompt])
    assert_close(ours(tokens), theirs(tokens).logits.float(), atol=1e-4, rtol=1e-5)
    assert ours.generate([prompt], 8) == [greedy(lambda x: theirs(x).logits, prompt, 8)]
