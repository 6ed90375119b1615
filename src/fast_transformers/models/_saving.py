"""Our own checkpoints: a description of the modules in JSON, and their tensors in safetensors."""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._layers.quantizing import quantize_layers
from .._support.resident import own_memory
from ._checkpoint import CONFIG, GENERATION_CONFIG, WEIGHTS, Checkpoint, optional, some
from ._description import Describer
from ._generation_config import settings
from ._rebuilding import Rebuilder, from_version_1

_FORMAT, _VERSION = "fast-transformers", 2
# Files by which transformers, peft and others would take a folder for a model of theirs.
_MODEL_FILES = CONFIG, "adapter_config.json", "*.safetensors", "*.index.json", "*_model*.bin"
_Model = TypeVar("_Model", bound=nn.Module)


def is_ours(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("format") == _FORMAT


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    describer = Describer(type(model))
    config = {"format": _FORMAT, "version": _VERSION, "model": describer.module(model)}
    write(folder, config, describer.tensors)


def write(
    folder: str | os.PathLike[str],
    config: dict[str, Any],
    tensors: dict[str, Tensor],
    generation_config: dict[str, Any] | None = None,
) -> None:
    safetensors = optional("safetensors.torch")
    tensors = {name: _on_its_own(x) for name, x in tensors.items()}
    folder = Path(folder).expanduser()
    _refuse_to_replace(folder)
    texts = {CONFIG: json.dumps(config, indent=1) + "\n"}
    notes = {"format": "pt", "written_by": _FORMAT}
    is_outdated = _wrote_generation_config(folder)
    if generation_config is not None:
        text = json.dumps(generation_config, indent=1) + "\n"
        texts[GENERATION_CONFIG] = notes[GENERATION_CONFIG] = text
        if not is_outdated:
            _refuse_other_settings(folder / GENERATION_CONFIG, text)
    folder.mkdir(parents=True, exist_ok=True)
    # All files are whole and on the disk before any takes the place of an older one.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as name:
        draft = Path(name)
        for file, text in texts.items():
            (draft / file).write_text(text, encoding="utf-8")
        safetensors.save_file(tensors, draft / WEIGHTS, notes)
        shutil.copymode(draft / CONFIG, draft / WEIGHTS)  # safetensors ignores the umask.
        for file in WEIGHTS, *texts:
            with (draft / file).open("r+b") as written:
                os.fsync(written.fileno())
        for file in WEIGHTS, *texts:
            os.replace(draft / file, folder / file)
    if is_outdated and generation_config is None:
        (folder / GENERATION_CONFIG).unlink()


def _refuse_to_replace(folder: Path) -> None:
    """Only a checkpoint of our own may be in the way."""
    found = {x.name for pattern in _MODEL_FILES for x in folder.glob(pattern)}
    with suppress(OSError, ValueError):
        checkpoint = Checkpoint(folder)
        is_export = found == {CONFIG, WEIGHTS} and "architectures" in checkpoint.config
        if is_ours(checkpoint) or (is_export and _notes(folder).get("written_by") == _FORMAT):
            return
    if found:
        raise FileExistsError(
            f"{folder} holds {some(found)}, which save_pretrained did not write. Nothing was "
            "changed: choose another folder."
        )


def _notes(folder: Path) -> dict[str, str]:
    """The metadata of its weights, if it has any."""
    library = optional("safetensors")
    with suppress(OSError, library.SafetensorError), library.safe_open(folder / WEIGHTS, "pt") as x:
        return x.metadata() or {}
    return {}


def _wrote_generation_config(folder: Path) -> bool:
    """Whether it has one that is still as an earlier save wrote it."""
    with suppress(OSError, ValueError):
        found = (folder / GENERATION_CONFIG).read_text(encoding="utf-8")
        return found == _notes(folder).get(GENERATION_CONFIG)
    return False


def _refuse_other_settings(path: Path, text: str) -> None:
    with suppress(ValueError, AttributeError):  # It holds no JSON object.
        if not path.exists() or settings(json.loads(path.read_bytes())) == settings(
            json.loads(text)
        ):
            return
    raise FileExistsError(
        f"{path} has other settings than the model, and save_pretrained did not write them. "
        "Nothing was changed: put them into model.generation_config, or remove the file."
    )


def _on_its_own(x: Tensor) -> Tensor:
    """safetensors takes no views. Most tensors are none, and need no copy."""
    x = x.detach().cpu().contiguous()
    return x if x.untyped_storage().nbytes() == x.nbytes else x.clone()


def load(
    kind: type[_Model], checkpoint: Checkpoint, dtype: torch.dtype | None, quantize: bool
) -> _Model:
    where, version = f"{CONFIG} of {checkpoint.name}", checkpoint.config.get("version")
    if version not in (1, _VERSION):
        raise ValueError(
            f"{where} has version {version!r}, but this release reads 1 and {_VERSION}."
        )
    weights = checkpoint.read_weights(mapped=quantize)
    rebuilder = Rebuilder(kind)
    try:
        described: Any = checkpoint.config["model"]
        described = from_version_1(described) if version == 1 else described
        model = rebuilder.module(described)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{where} is damaged: {error!r}") from error
    if not isinstance(model, kind):
        raise ValueError(f"{where} describes a {type(model).__name__}, not a {kind.__name__}.")
    if unused := weights.keys() - rebuilder.fill(model, weights, dtype):
        raise ValueError(f"{WEIGHTS} has {some(unused)}, for which {where} has no place.")
    if quantize:
        quantize_layers(model)
        own_memory(model)  # The file may be replaced while the model lives.
    return model
