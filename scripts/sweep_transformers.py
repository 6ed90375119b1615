"""Check every model family of transformers under `accelerate`, then under "full" attention.

    python scripts/sweep_transformers.py [FAMILY...]

Each family is built small, with random weights. The exit status is 1 if `accelerate` changes or
breaks any, or if one differs from eager under `use_attention` without raising.
Nothing is downloaded.
"""

import inspect
import os
import re
import signal
import sys
import warnings
from collections import Counter
from contextlib import suppress
from copy import copy, deepcopy

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from fast_transformers import accelerate, use_backend
from fast_transformers._accelerate.huggingface.packing import is_hybrid, is_separable
from fast_transformers.integrations.huggingface import use_attention

SECONDS = 10  # Of processor time, for one family.
PARAMETERS = 20e6
SKIPPING = set()  # The classes in which padding was really skipped.
TOLERANCE = 2e-4  # Of the largest output.
LENGTH = 12
HEADS = [
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_MAPPING_NAMES,
    *(names for title, names in vars(auto).items() if re.match("MODEL_FOR.*NAMES", title)),
]
# New values for the whole numbers of a config, by name. Later recipes change fewer of them.
DEPTH = {r"(?!.*(conv|feat|shared|dense))(\w*_layers|n_layer|depth)": 2}
BULK = {
    r"(\w*_)?vocab_size\w*": 128,
    r"(\w*_)?(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim)\w*|d_ff|n_inner": 32,
    r"(n|num|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok\w*|moe_(top_?)?k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"sliding_window\w*|attention_chunk_size|local_attention": 4,
}
WIDTH = {
    r"(\w*_)?(hidden_size|embed_dim|embedding_size|hidden_dim)|d_model|n_embd|dim|emb_dim": 64,
    r"(\w*_)?(attention_heads|num_heads|n_heads?)": 4,
    r"(\w*_)?(key_value|kv)_heads": 4,
    r"(global_|swa_|v_|qk_rope_|qk_nope_)?head_dim|d_kv|kv_channels|\w*_lora_rank": 16,
    r"rotary_dim": 8,
    r"upsample_groups": 64,
}
GROUPED = {r"(\w*_)?(key_value|kv)_heads": 2}
WIDE_HEADS = {r"hidden_size": 256, r"num_(attention|key_value)_heads": 2}
RECIPES = [
    DEPTH | BULK | WIDTH | GROUPED,
    DEPTH | BULK | WIDTH,
    DEPTH | BULK | WIDE_HEADS,
    BULK | WIDTH,
    DEPTH | BULK,
    BULK,
    {},
]
# For what some default configs leave out.
MISSING = {
    "vocab_size": 128,
    "pad_token_id": 1,
    "n_routed_experts": 4,
    "head_dim": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 2,
    "attn_layer_indices": [1],
    "vocabulary_map": {"<image>": 100},
}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
# For families that no recipe fits.
SPECIAL = {
    "qwen2_vl|colqwen2|qwen2_5_omni_thinker|glm(46v|4v|4v_text|_image|_image_text|_ocr|ga)": {
        "rope_parameters": ROPE
    },
    "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "xmod": {"default_language": "en_XX"},
    "swin": {"embed_dim": 24},
    "speech_to_text": {"max_source_positions": 32},
    "pixtral": {"image_size": 64},
}


class OutOfTime(BaseException):
    """No `except Exception` swallows it."""


def shrunk(config, recipe, special):
    changes, layers = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = shrunk(value, recipe, special if name != "vision_config" else {})
        elif value is None and name in MISSING:
            changes[name] = MISSING[name]
        elif type(value) is int and re.search("(pad|bos|eos|start)_token_id", name) and recipe:
            changes[name] = min(value, 3)
        elif type(value) is int:
            for pattern, limit in recipe.items():
                if re.fullmatch(pattern, name):
                    changes[name] = min(value, limit)
        elif isinstance(value, list) and len(value) == layers and DEPTH.keys() <= recipe.keys():
            last = "full_attention" if value[0] == "linear_attention" else value[0]
            changes[name] = [value[0], next((x for x in value if x != value[0]), last)]
    return type(config)(**changes | {n: copy(special[n]) for n in special if n in vars(config)})


def randomise(model):
    """As initialised, most models attend almost evenly, and some gate their attention shut."""
    for weight in model.parameters():
        if weight.is_floating_point() and weight.dim() > 1 and weight.numel():
            weight.uniform_(-2, 2).mul_(weight[0].numel() ** -0.5)
        elif weight.is_floating_point():
            weight.add_(torch.rand_like(weight) * (weight.abs() < 1e-3) / 4)


def possible_inputs(model):
    accepted = inspect.signature(model.forward).parameters
    vision = getattr(model.config, "vision_config", model.config)
    size = getattr(vision, "image_size", None) or 64
    size = (size, size) if isinstance(size, int) else size
    bins = getattr(model.config, "num_mel_bins", 80)
    frames = 2 * getattr(model.config, "max_source_positions", 32)
    text = {"input_ids": torch.randint(4, 30, (2, LENGTH))}
    text["input_ids"][:, 6:8] = torch.tensor([3, 30])  # CLIP pools at the end token or the largest.
    others = [
        ("pixel_values", (getattr(vision, "num_channels", 3), *size)),
        ("pixel_values", (getattr(vision, "num_frames", 2), 3, *size)),
        ("input_values", (4000,)),
        ("input_values", (1, 4000)),
        ("input_values", (getattr(model.config, "max_length", 64), bins)),
        ("input_features", (bins, frames)),
        ("input_features", (frames, bins)),
    ]
    others = [{name: torch.randn(2, *shape)} for name, shape in others if name in accepted]
    for inputs in text, *others, *(text | other for other in others):
        if "decoder_input_ids" in accepted:
            inputs = inputs | {"decoder_input_ids": text["input_ids"].flip(1)}
        if inputs.keys() <= accepted.keys():
            yield inputs
    if "grid_thw" in accepted:  # Two images as one list of patches.
        width = (
            3 * getattr(vision, "temporal_patch_size", 1) * getattr(vision, "patch_size", 1) ** 2
        )
        grid = torch.tensor([[1, 4, 4], [1, 2, 4]])
        yield {next(iter(accepted)): torch.randn(24, width), "grid_thw": grid}


def run(model, inputs, real=None):
    """The logits, or else the first float output, without the places of padding."""
    torch.manual_seed(0)
    output = model(**inputs)
    found = [output.get("logits"), *output.values()] if isinstance(output, dict) else [*output]
    result = next(x for x in found if torch.is_tensor(x) and x.is_floating_point() and x.dim())
    return result[real] if real is not None and result.shape[:2] == real.shape else result


def cached(model, inputs, real):
    """A prompt, three more tokens, and one."""
    prefix = "decoder_" if "decoder_input_ids" in inputs else ""
    cache, results = None, []
    for start, end in (0, LENGTH - 4), (LENGTH - 4, LENGTH - 1), (LENGTH - 1, LENGTH):
        step = {
            f"{prefix}input_ids": inputs[f"{prefix}input_ids"][:, start:end],
            f"{prefix}attention_mask": real[:, :end].long(),
        }
        output = model(**inputs | step, use_cache=True, **({"cache": cache} if start else {}))
        cache = output["cache"]
        results.append(output[0])
    return torch.cat(results, 1)[real]


def cases(inputs):
    yield "plain", lambda model: run(model, inputs)
    if not any(name.endswith("input_ids") for name in inputs):
        return
    right = torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 3]])
    left = right.flip(1)
    for side, real in ("left", left), ("right", right):
        masks = {
            n.replace("input_ids", "attention_mask"): real.long() for n in inputs if "ids" in n
        }
        yield side, lambda model, masks=masks, real=real: run(model, inputs | masks, real)
    packed = inputs | {"position_ids": torch.tensor([[*range(5), *range(LENGTH - 5)]] * 2)}
    yield "packed", lambda model: run(model, packed | {"use_cache": False})
    yield "restart with a cache", lambda model: run(model, packed | {"use_cache": True})
    yield "cached", lambda model: cached(model, inputs, torch.ones_like(left))
    yield "cached left", lambda model: cached(model, inputs, left)


def apart(inputs):
    """The two sequences of the packed case, each in a call of its own."""
    pieces = [inputs | {"input_ids": x} for x in inputs["input_ids"].tensor_split([5], 1)]
    return lambda model: torch.cat([run(model, piece) for piece in pieces], 1)


def distance(got, want):
    if got.shape != want.shape:
        return torch.inf
    return ((got - want).abs().max() / want.abs().max()).nan_to_num(torch.inf).item()


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:100]}"


def outcomes(model, inputs):
    found, separable = {}, any(map(is_separable, filter(is_hybrid, model.modules())))
    for name, case in cases(inputs):
        # Untouched, delta layers run on from one packed sequence into the next.
        reference = apart(inputs) if name == "packed" and separable else case
        with suppress(Exception):  # Not every family has a cache, or takes positions.
            if (result := reference(model)).isfinite().all():
                found[name] = case, result
    return found


def faults_of_accelerate(model, expected):
    for name, (case, want) in expected.items():
        for skip_padding in (False, True) if name.endswith(("left", "right")) else (False,):
            label = f"{name} with skip_padding" if skip_padding else name
            try:  # A chosen back end takes calls of any size.
                with accelerate(model, skip_padding) as handle, use_backend("native"):
                    got = case(model)
            except Exception as error:
                yield f"{label} {describe(error)}"
                continue
            if (error := distance(got, want)) > TOLERANCE:
                yield f"{label} {error:.1g}"
            SKIPPING.update([type(model)] if "skipping padding (calls" in str(handle) else [])


def is_chaotic(model, case, want):
    """Whether moving each weight by its last digit shows, as in a model that picks best matches."""
    moved = deepcopy(model)
    for weight in moved.parameters():
        weight *= 1 + 1e-7 * torch.randn_like(weight)
    return distance(case(moved), want) > TOLERANCE


def compare(model, inputs):
    expected = outcomes(model, inputs)
    if faults := list(faults_of_accelerate(model, expected)):
        if is_chaotic(model, *expected["plain"]):
            return "not run", "rounding alone changes its output"
        return "DIFFERS", f"under accelerate: {', '.join(faults)}"
    try:
        use_attention(model, "full", allow_partial=True)
    except ValueError as error:
        return "cannot be switched", describe(error)
    wrong, raised = {}, {}
    for name, (case, want) in expected.items():
        try:
            got = case(model)
        except Exception as error:
            raised[name] = describe(error)
            continue
        if distance(got, want) > TOLERANCE:
            wrong[name] = got
    if wrong.keys() == {"left"} and model._supports_sdpa:
        # Some models pool at a padded token that sees no key. There eager averages all values,
        # and sdpa gives zero.
        model.set_attn_implementation("sdpa")
        if distance(wrong["left"], expected["left"][0](model)) <= TOLERANCE:
            return "matches sdpa", "left"
    if wrong:
        return "DIFFERS", ", ".join(f"{n} {distance(wrong[n], expected[n][1]):.1g}" for n in wrong)
    if "plain" in raised:
        return "raises", raised["plain"]
    # A match proves something only if a change to our attention shows.
    use_attention(model, "full", allow_partial=True, softmax_temp=1e-9)
    if distance(run(model, inputs), expected["plain"][1]) < 10 * TOLERANCE:
        return "attention has no effect", ""
    if raised:
        return "matches or raises", f"{', '.join(raised)}: {next(iter(raised.values()))}"
    return "matches", ", ".join(expected)


def judge(family):
    name = next(names[family] for names in HEADS if family in names)
    special = next((SPECIAL[key] for key in SPECIAL if re.fullmatch(key, family)), {})
    reasons = []
    for recipe in RECIPES:
        torch.manual_seed(0)
        try:
            kind = getattr(transformers, name if isinstance(name, str) else name[0])
            config = shrunk(kind.config_class(), recipe, special)
            config._attn_implementation = "eager"
            with torch.device("meta"):
                outline = kind(config)
            if outline.num_parameters() > PARAMETERS:
                raise MemoryError("too many parameters")
            candidates = list(possible_inputs(outline))
            if not candidates:
                return "not run", "no generic input"
            model = kind(config).float().eval()
            randomise(model)
        except Exception as error:
            reasons.append(describe(error))
            continue
        for inputs in candidates:
            try:
                assert run(model, inputs).isfinite().all(), "eager is not finite"
            except Exception as error:
                reasons.append(describe(error))
            else:
                return compare(model, inputs)
    return "not run", reasons[0]


def out_of_time(*_):
    raise OutOfTime


@torch.no_grad()
def main():
    known = sorted({family for names in HEADS for family in names})
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"transformers has no family called {', '.join(sorted(unknown))}.")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    signal.signal(signal.SIGPROF, out_of_time)
    counts = Counter()
    for family in sys.argv[1:] or known:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            verdict, detail = judge(family)
        except OutOfTime:
            verdict, detail = "not run", "out of time"
        signal.setitimer(signal.ITIMER_PROF, 0)
        counts[verdict] += 1
        print(f"{family}: {verdict} ({detail})", flush=True)
    print(f"transformers {transformers.__version__}, {counts.total()} families: {dict(counts)}")
    print(f"Padding was skipped in {len(SKIPPING)}.")
    sys.exit("DIFFERS" in counts)


if __name__ == "__main__":
    main()
