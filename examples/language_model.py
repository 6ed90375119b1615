"""Train a hybrid on the paragraphs of a text file, packed. Then save it, load it and generate."""

import argparse
import random
import re
from itertools import accumulate
from pathlib import Path

import torch

from fast_transformers.builders import TransformerEncoderBuilder
from fast_transformers.models import LanguageModel

END, LONGEST = 0, 512  # Tokens are bytes, and byte 0 stands between documents.


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="UTF-8, with a blank line between documents")
    parser.add_argument("--folder", default="byte-model", help="where to save the model")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args(argv)
    try:
        paragraphs = re.split(r"\n\s*\n", args.text.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8: {error}")
    texts = [[END, *text.strip().encode(), END] for text in paragraphs if text.strip()]
    documents = [x[i : i + LONGEST + 1] for x in texts for i in range(0, len(x) - 1, LONGEST)]
    if not documents or any(END in text[1:-1] for text in texts):
        parser.error(f"{args.text} holds no UTF-8 text")

    random.seed(0), torch.manual_seed(0)
    options = {"attention_type": ["gated-deltanet", "full"], "n_layers": 2, "n_heads": 2}
    options |= {"query_dimensions": 32, "value_dimensions": 32, "feed_forward_dimensions": 192}
    options |= {"norm_first": True, "rotary": True, "dropout": 0.0, "attention_dropout": 0.0}
    model = LanguageModel(256, TransformerEncoderBuilder.from_kwargs(**options).get())
    model.stop_tokens = (END,)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(1, args.steps + 1):
        batch = [torch.tensor(document) for document in random.choices(documents, k=8)]
        cu_seqlens = torch.tensor([0, *accumulate(map(len, batch))])
        loss = model.loss(torch.cat(batch)[None], cu_seqlens=cu_seqlens)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0 or step == args.steps:
            print(f"step {step}: loss {loss.item():.3f}")

    model.save_pretrained(args.folder)
    model = LanguageModel.from_pretrained(args.folder)
    for tokens in model.generate([[END]] * 3, 200, temperature=0.6, stop_tokens=model.stop_tokens):
        print(repr(bytes(tokens).rstrip(b"\0").decode(errors="replace")))


if __name__ == "__main__":
    main()
