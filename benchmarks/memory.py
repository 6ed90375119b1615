"""The resident memory of a saved int8 model, above that of the imports, beside its file's size.

Each is loaded in a fresh process, and reads 32 tokens. It needs Linux's /proc.
"""

import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from machine import print_table

from fast_transformers import quantize
from fast_transformers.models import LanguageModel

SMOLLM2 = "HuggingFaceTB/SmolLM2-360M-Instruct"
MODELS = {
    "SmolLM2-360M in transformers": ("LlamaForCausalLM", SMOLLM2),
    "SmolLM2-360M in LanguageModel": ("LanguageModel", SMOLLM2),
    "BERT-base in transformers": ("BertModel", "google-bert/bert-base-uncased"),
}


def _class(name: str) -> Any:
    return LanguageModel if name == "LanguageModel" else getattr(transformers, name)


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) << 10


def save(kind: str, name: str, folder: str) -> None:
    model = _class(kind).from_pretrained(name, dtype=torch.float32)
    quantize(model)
    model.save_pretrained(folder)


def growth(kind: str, folder: str) -> tuple[int, int]:
    """Bytes: at the end, and at the most."""
    load = _class(kind).from_pretrained  # This imports the model's code.
    before = _status("VmRSS")
    model = load(folder)
    with torch.no_grad():
        model(torch.arange(1000, 1032)[None])
    return _status("VmRSS") - before, _status("VmHWM") - before


def in_a_fresh_process(function: Any, *arguments: str) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def lines(title: str) -> list[list[str]]:
    kind, name = MODELS[title]
    with tempfile.TemporaryDirectory() as folder:
        in_a_fresh_process(save, kind, name, folder)
        size = sum(x.stat().st_size for x in Path(folder).glob("*.safetensors"))
        found = in_a_fresh_process(growth, kind, folder)
    cells = [f"{x / 2**20:,.0f} ({x / size:.2f}×)" for x in found]
    return [[title, f"{size / 2**20:,.0f}", *cells]]


if __name__ == "__main__":
    print_table("Memory", ("Saved in int8", "File, MiB", "Resident", "Peak"), lines, list(MODELS))
