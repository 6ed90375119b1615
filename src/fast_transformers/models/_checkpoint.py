"""The files of a model, in a folder or on Hugging Face's hub."""

import json
import os
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import Tensor

CONFIG, WEIGHTS = "config.json", "model.safetensors"
GENERATION_CONFIG = "generation_config.json"
_INDEX = f"{WEIGHTS}.index.json"
_ADAPTER = "adapter_config.json"


def optional(name: str) -> Any:
    """One of Hugging Face's libraries, which come with an extra."""
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"Loading and saving models needs {error.name}. In the project's folder, run: "
            'pip install ".[huggingface]"',
            name=error.name,
        ) from error


class Checkpoint:
    """Fetches each file when it is asked for, so that a refused config costs no large download."""

    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self._revision = os.fspath(name_or_folder), revision
        path = Path(os.path.expanduser(self.name))
        self.folder = path if self.name and path.is_dir() else None
        if self.folder is None and (path.is_file() or not isinstance(name_or_folder, str)):
            raise FileNotFoundError(f"{self.name} is not a folder, but must hold {CONFIG}.")
        config = self.read_json(CONFIG)
        if config is None:
            only = (
                f" An adapter alone ({_ADAPTER}) cannot be loaded." if self._find(_ADAPTER) else ""
            )
            raise FileNotFoundError(f"{self.name} has no {CONFIG}.{only}")
        self.config = config

    def read_json(self, name: str) -> dict[str, Any] | None:
        """None if there is no such file."""
        if (path := self._find(name)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{path} holds a {type(content).__name__}, but must hold an object.")
        return content

    def read_weights(self, mapped: bool = True) -> dict[str, Tensor]:
        """With `mapped`, views of the files: copy those that are kept."""
        if self._find(_ADAPTER):
            raise ValueError(
                f"{self.name} has {_ADAPTER}, so transformers would add an adapter to its weights. "
                "Load it there, call merge_and_unload, and save the result in another folder."
            )
        named = self.config.get("transformers_weights")
        if named is not None and not (
            str(named).endswith((".safetensors", ".safetensors.index.json")) and self._find(named)
        ):
            raise FileNotFoundError(
                f"transformers_weights in {CONFIG} is {named!r}, which is no safetensors file here."
            )
        if not str(named).endswith(".json") and (path := self._find(named or WEIGHTS)):
            return _read_tensors(path, mapped)
        shards = (self.read_json(named or _INDEX) or {}).get("weight_map")
        if not isinstance(shards, dict):
            raise FileNotFoundError(
                f"{self.name} has neither {WEIGHTS} nor a weight_map in {_INDEX}. Only "
                "safetensors are read: load the model with transformers, and save it again."
            )
        weights: dict[str, Tensor] = {}
        for name in sorted(set(map(str, shards.values()))):
            if (path := self._find(name)) is None:
                raise FileNotFoundError(f"{_INDEX} lists {name}, which is no file of {self.name}.")
            weights |= _read_tensors(path, mapped)
        return weights

    def _find(self, name: str) -> Path | None:
        if Path(name).is_absolute() or ".." in Path(name).parts:  # A file may name no other's.
            return None
        if self.folder is not None:
            return self.folder / name if (self.folder / name).is_file() else None
        hub, errors = optional("huggingface_hub"), optional("huggingface_hub.errors")
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self._revision))
        except (errors.EntryNotFoundError, errors.HFValidationError, OSError) as error:
            if name == CONFIG:
                raise FileNotFoundError(
                    f"{self.name} is not a folder, and the hub gave no such model: {error}"
                ) from error
            if isinstance(error, errors.EntryNotFoundError):
                return None
            raise


def _read_tensors(path: Path, mapped: bool) -> dict[str, Tensor]:
    library = optional("safetensors")
    try:
        with library.safe_open(path, "pt", backend="mmap" if mapped else "pread") as file:
            found = ((name, file.get_tensor(name)) for name in file.offset_keys())
            return {name: x if mapped else x.clone() for name, x in found}  # Torch's is aligned.
    except library.SafetensorError as error:
        raise ValueError(f"{path} is damaged or incomplete: {error}") from error


def some(names: Any) -> str:
    """The first few names of a collection, for a message."""
    first, rest = sorted(names)[:3], len(names) - 3
    return ", ".join(first) + (f" and {rest} more" if rest > 0 else "")
