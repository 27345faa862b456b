"""Redirects the calls of PyTorch, safetensors and transformers to ours, for files on a gpufs mount.

Each library is patched once it is imported. Importing one earlier than the program does would make it miss the environment
variables that the program sets first.
"""

import functools
import importlib
import importlib.machinery
import inspect
import sys
import types
from collections.abc import Callable, Sequence

from gpufs._mounts import is_on_mount

_Function = Callable[..., object]


def _on_mounts(stock: _Function, name: str, path_parameter: str) -> _Function:
    """Returns a function that calls the one of that name in gpufs.torch, if the path is on a mount."""
    position = list(inspect.signature(stock).parameters).index(path_parameter)

    @functools.wraps(stock)
    def either(*arguments: object, **keywords: object) -> object:
        if is_on_mount(arguments[position] if position < len(arguments) else keywords.get(path_parameter)):
            ours: _Function = getattr(importlib.import_module("gpufs.torch"), name)
            if _accepts(ours, arguments, keywords):
                return ours(*arguments, **keywords)
        return stock(*arguments, **keywords)

    return either


def _accepts(function: _Function, arguments: tuple[object, ...], keywords: dict[str, object]) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def _replace_everywhere(old: object, new: object) -> None:
    # Modules that are imported already have their own references. Ours reach PyTorch through torch.serialization.
    for name, module in list(sys.modules.items()):
        if name != "torch.serialization" and issubclass(type(module), types.ModuleType):
            namespace = object.__getattribute__(module, "__dict__")
            namespace.update({key: new for key, value in list(namespace.items()) if value is old})


def _patch_torch(torch: types.ModuleType) -> None:
    for name in ("save", "load"):
        either = _on_mounts(getattr(torch, name), name, "f")
        either.__module__ = "torch"  # pickle looks a function up by its module and name
        _replace_everywhere(getattr(torch, name), either)


def _patch_safetensors(safetensors: types.ModuleType) -> None:
    stock = safetensors.safe_open

    class Either(type):
        """Keeps safe_open a class, for annotations and isinstance."""

        def __call__(cls, *arguments: object, **keywords: object) -> object:
            if is_on_mount(arguments[0] if arguments else keywords.get("filename")):
                framework = arguments[1] if len(arguments) > 1 else keywords.get("framework")
                if framework in ("pt", "torch", "pytorch"):
                    return importlib.import_module("gpufs._patched_open").open_on_mount(stock, *arguments, **keywords)
            return stock(*arguments, **keywords)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, stock) or type(instance).__module__ in ("gpufs._patched_open", "gpufs._safe_open")

    _replace_everywhere(stock, Either("safe_open", (), {"__doc__": stock.__doc__, "__module__": "safetensors"}))


def _patch_safetensors_torch(module: types.ModuleType) -> None:
    # Its load_file calls safe_open.
    _replace_everywhere(module.save_file, _on_mounts(module.save_file, "save_file", "filename"))


def _patch_transformers(module: types.ModuleType) -> None:
    importlib.import_module("gpufs._patched_open").hook_transformers(module)


_PATCHES = {
    "torch": _patch_torch,
    "safetensors": _patch_safetensors,
    "safetensors.torch": _patch_safetensors_torch,
    "transformers.core_model_loading": _patch_transformers,
}


class _PatchAfterImport:
    """A finder that lets the others find a module, and has it patched once it has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _PATCHES:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: types.ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _PATCHES[name](module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


@functools.cache
def apply() -> None:
    imported = [name for name in _PATCHES if name in sys.modules]
    sys.meta_path.insert(0, _PatchAfterImport())
    for name in imported:
        _PATCHES[name](sys.modules[name])
