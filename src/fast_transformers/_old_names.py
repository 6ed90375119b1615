"""Private modules that pickles or the original's programs name, and where they are now."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_PREFIX = f"{__package__}."

#: An old module → its present home, and the names in it that have changed since.
_MOVED: dict[str, tuple[str, dict[str, str]]] = {
    "_blocks": ("_layers.blocks", {}),
    "recurrent.attention._scans": ("recurrent.attention._named", {}),
    "recurrent.attention._softmax": ("recurrent.attention._named", {}),
    "recurrent._utils": ("recurrent.steps", {"check_state": "state_or_memory"}),
    "models._gated_softmax": ("attention.gated_full_attention", {}),
    "integrations.routes": ("_accelerate.routes.route", {}),
    "_accelerate._watch": ("_accelerate.routes.watch", {}),
    "_accelerate._torch_layers": ("_accelerate.routes.torch_layers", {}),
    "_accelerate._transformers": ("_accelerate.huggingface.routes", {}),
    "integrations.huggingface.delta": ("_accelerate.huggingface.mixers", {"DeltaLayer": "Mixer"}),
    "integrations.huggingface.recurrent": ("_accelerate.huggingface.packing", {}),
    "integrations.huggingface._delta": ("_old_names", {"_mark": "_nothing"}),
    "_routes": ("_accelerate.routes", {}),
    "_routes.padding": ("_accelerate.padding", {}),
    "_routes.padding._route": ("_accelerate.padding._route", {}),
    **{f"_routes.{x}": (f"_accelerate.routes.{x}", {}) for x in ("route", "torch_layers", "watch")},
    **{
        f"integrations.huggingface.{x}": (f"_accelerate.huggingface.{x.lstrip('_')}", {})
        for x in ("_attention", "_blocks", "_masks", "_mixers", "_packing", "routes")
    },
}


def _nothing(*_: object) -> None:
    """Stands in for a hook that has no work left."""


class _OldNames(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_old = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in _MOVED
        return ModuleSpec(name, self, is_package=True) if is_old else None

    def exec_module(self, module: ModuleType) -> None:
        home, renamed = _MOVED[module.__name__.removeprefix(_PREFIX)]
        found = vars(import_module(_PREFIX + home))
        vars(module).update({name: x for name, x in found.items() if not name.startswith("__")})
        vars(module).update({old: found[new] for old, new in renamed.items()})


sys.meta_path.append(_OldNames())
