"""Turn a pretrained model into a hybrid: swap layers to a recurrent type, and fit them."""

import argparse
import copy
import time
from functools import partial
from pathlib import Path

import torch
from _training import make_parser, positive, print_table, train
from transformers import AutoTokenizer

from fast_transformers import swap_attention
from fast_transformers.models import LanguageModel, PromptCache

# In SmolLM2-135M, each of these alone can be swapped at little cost. Layers 0 and 1 cannot.
LAYERS = [4, 6, 9, 12, 14, 18]
NEW_TOKENS = 32


@torch.no_grad()
def measured(name, model, held_out, length):
    """Perplexity on pieces of `length`. State and speed with all of `held_out` as the prompt."""
    losses = [model.loss(piece[None]) for piece in held_out.view(-1, length)]
    cache, times = PromptCache(), [time.perf_counter()]
    times += [time.perf_counter() for _ in model.stream([held_out], NEW_TOKENS)]
    model.generate([held_out], 1, cache=cache)
    speed = 1 / torch.tensor(times[1:], dtype=torch.float64).diff().median()
    figures = torch.stack(losses).mean().exp(), cache.nbytes / 2**20, times[1] - times[0], speed
    return [name, *(f"{x:.2f}" for x in figures)]


@torch.no_grad()
def recorded(model, layers, pieces):
    """For each layer, what its attention read and what it gave, on all the pieces."""
    seen = {index: [] for index in layers}
    hooks = [
        model.encoder.layers[index].attention.register_forward_hook(
            lambda _, inputs, output, pairs=pairs: pairs.append((inputs[0], output))
        )
        for index, pairs in seen.items()
    ]
    for piece in pieces:
        x = model.embedding(piece[None])
        for layer in model.encoder.layers[: max(layers) + 1]:
            x = layer(x)
    for hook in hooks:
        hook.remove()
    return seen


def imitation_loss(pairs, attention, generator):
    x, target = pairs[torch.randint(len(pairs), (), generator=generator)]
    return (attention(x, x, x) - target).square().mean() / target.square().mean()


def parse(argv):
    parser = make_parser(__doc__, steps=300)
    parser.add_argument("text", type=Path, help="UTF-8, to fit on and to measure with")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--attention", default="gated-deltanet", help="the recurrent type")
    parser.add_argument("--layers", type=int, nargs="+", default=LAYERS)
    parser.add_argument("--length", type=positive, default=512, help="tokens in a piece")
    parser.add_argument("--folder", help="where to save the hybrid")
    args = parser.parse_args(argv)
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8: {error}")
    tokens = AutoTokenizer.from_pretrained(args.model).encode(text[:1_000_000], verbose=False)
    if "\0" in text or len(tokens) < 16 * args.length:
        parser.error(f"{args.text} must be UTF-8 text of {16 * args.length:,} tokens or more")
    pieces = torch.tensor(tokens[: len(tokens) // args.length * args.length]).view(-1, args.length)
    return argparse.Namespace(**vars(args), held_out=pieces[-8:].flatten(), pieces=pieces[:-8][:96])


def main(argv=None):
    args = parse(argv)
    torch.manual_seed(args.seed)
    teacher = LanguageModel.from_pretrained(args.model)
    hybrid = swap_attention(copy.deepcopy(teacher), args.attention, args.layers)
    layers = [index % len(hybrid.encoder.layers) for index in args.layers]
    measure = partial(measured, held_out=args.held_out, length=args.length)
    rows = [measure("original", teacher), measure("swapped", hybrid)]
    for index, pairs in recorded(teacher, layers, args.pieces).items():
        attention, loss = hybrid.encoder.layers[index].attention, partial(imitation_loss, pairs)
        train(f"layer {index}", attention, loss, steps=args.steps, rate=1e-2, seed=args.seed)
    rows.append(measure("fitted", hybrid))
    print_table(["Model", "Perplexity", "State, MiB", "Prompt, s", "Tokens/s"], rows)
    if args.folder:
        hybrid.save_pretrained(args.folder)
        AutoTokenizer.from_pretrained(args.model).save_pretrained(args.folder)
    return rows


if __name__ == "__main__":
    main()
