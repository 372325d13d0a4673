"""Makes the stand-ins importable under the names of the libraries that they replace."""

import contextlib
import importlib
import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from ._libraries import KERNEL_LIBRARIES, LIBRARIES, library_of, supplied_in

_ABSENT = object()
_changes: list[tuple[dict[str, Any], str, Any, Any]] = []  # namespace, key, the old value and ours


def _put(namespace: dict[str, Any], key: str, value: Any) -> None:
    old = namespace.get(key, _ABSENT)
    if old is not value:
        _changes.append((namespace, key, old, value))
        namespace[key] = value


def _hide(spec: ModuleSpec) -> None:
    """Has `importlib.util.find_spec` answer None for a stand-in: transformers takes a spec as proof of the kernels.

    Only a wrapper can, since `import a.b` needs `a` in `sys.modules`, and no import hook is asked about a module there.
    If `uninstall` finds a later wrapper over this one it leaves both, and this one never meets its spec again.
    """
    earlier = importlib.util.find_spec

    @torch.compiler.assume_constant_result  # as torch.compile does for the original, which it could not trace
    def find_spec(name: str, package: str | None = None) -> ModuleSpec | None:
        found = earlier(name, package)
        return None if found is spec else found

    _put(vars(importlib.util), "find_spec", find_spec)


def _stand_in(name: str, is_package: bool, failure: Exception) -> ModuleType:
    """An empty module. It has a spec, without which `find_spec` raises, and no metadata, so no version check passes."""
    spec = ModuleSpec(name, None, is_package=is_package)
    real = None
    with contextlib.suppress(ImportError):
        real = importlib.util.find_spec(name)
    if real is not None:
        if real.submodule_search_locations is not None:  # the rest of a package may still work
            spec.submodule_search_locations = list(real.submodule_search_locations)
        lacks_only_kernels = isinstance(failure, ModuleNotFoundError) and failure.name in LIBRARIES
        if not lacks_only_kernels:
            warnings.warn(
                f"fused_norm.compat: {name} is installed but fails to import ({failure!r}); "
                "it will hold only what fused_norm supplies.",
                RuntimeWarning,
                stacklevel=4,
            )
    elif name in KERNEL_LIBRARIES:
        _hide(spec)
    module = importlib.util.module_from_spec(spec)
    if spec.submodule_search_locations is not None:
        del module.__file__  # None, on which `inspect` raises if it has seen the real package's file
    return module


def _load(name: str, is_package: bool) -> None:
    """Imports the real module or, failing that, puts a stand-in in its place."""
    try:
        module = importlib.import_module(name)
    except Exception as failure:  # an extension built for another torch fails in many ways
        module = _stand_in(name, is_package, failure)
        _put(sys.modules, name, module)
    parent, _, child = name.rpartition(".")
    if parent and child not in vars(sys.modules[parent]):
        _put(vars(sys.modules[parent]), child, module)


def _supply(library: str, supplied: dict[str, dict[str, Any]]) -> None:
    """Puts our objects in the library's modules, also where one of those has already imported what they replace."""
    places = [(vars(sys.modules[module]), name, ours) for module in supplied for name, ours in supplied[module].items()]
    originals = [(namespace[name], ours) for namespace, name, ours in places if callable(namespace.get(name))]
    # These libraries keep their classes, which call the functions that we replace. A block chooses between RMSNorm and
    # LayerNorm by `isinstance`, so a norm must have one class, whenever and from whichever module it was imported.
    keeps_classes = library in KERNEL_LIBRARIES
    kept = {ours: original for original, ours in originals if keeps_classes and isinstance(original, type)}
    for namespace, name, ours in places:
        _put(namespace, name, kept.get(ours, ours))

    replacements = {id(original): ours for original, ours in originals if ours not in kept}
    for module_name, module in sys.modules.copy().items():
        if library_of(module_name) == library and isinstance(module, ModuleType):
            for name, value in vars(module).copy().items():
                _put(vars(module), name, replacements.get(id(value), value))


def install(*names: str) -> None:
    """Makes the named libraries' norms ours, in their own modules and for every later import in this process.

    A library that is really installed is imported, and only its norms are replaced.
    """
    known = ", ".join(map(repr, LIBRARIES))
    if not names:
        raise TypeError(f"install needs the name of at least one library among {known}")
    for name in names:
        if not isinstance(name, str) or name not in LIBRARIES:
            raise ValueError(f"each name must be one of {known}, got {name!r}")

    supplied = {library: supplied_in(library) for library in names}
    modules = [module for library in names for module in supplied[library]]
    packages = {module.rpartition(".")[0] for module in modules}
    # Every import comes first: a real module that copied one of our names would keep it after `uninstall`.
    for module in modules:
        _load(module, module in packages)
    for library in names:
        _supply(library, supplied[library])


def uninstall() -> None:
    """Undoes every `install`. Whatever was imported with `from ... import` in the meantime stays ours."""
    while _changes:
        namespace, key, old, ours = _changes.pop()
        if namespace.get(key) is ours:
            if old is _ABSENT:
                del namespace[key]
            else:
                namespace[key] = old
