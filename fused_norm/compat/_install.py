"""Makes the stand-ins importable under the names of the libraries that they replace."""

import contextlib
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from . import (
    apex,
    dropout_layer_norm,
    fast_layer_norm,
    fla,
    flash_attn,
    flashinfer,
    fused_layer_norm_cuda,
    ipex,
    lightop,
    mamba_ssm,
    vllm,
)


def _exports(source: ModuleType, names: Iterable[str] | None = None) -> dict[str, Any]:
    return {name: getattr(source, name) for name in (source.__all__ if names is None else names)}


_APEX_MODULES = ("FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm")
_APEX_CONTRIB = ("FastLayerNorm", "FastLayerNormFN", "_fast_layer_norm")
_APEX_AUTOCAST = ("_cast_if_autocast_enabled", "_get_autocast_dtypes", "_get_current_dtype")
_APEX_NORMALIZATION = [name for name in apex.__all__ if name not in _APEX_CONTRIB + _APEX_AUTOCAST]
_FLA_MODULES = ("FusedLayerNormGated", "FusedLayerNormSwishGate", "FusedRMSNormGated", "FusedRMSNormSwishGate")
_FLA_FILES = {
    "fused_norm_gate": _exports(fla, [*_FLA_MODULES, "layer_norm_gated", "rms_norm_gated"]),
    "l2norm": _exports(fla, ["L2Norm", "l2_norm", "l2norm"]),
    "layernorm_gated": _exports(fla, ["LayerNormGated", "RMSNormGated", "layernorm_fn", "rmsnorm_fn"]),
}

# For each library, what we supply in each of its modules. A package comes before the modules in it.
_LIBRARIES: dict[str, dict[str, dict[str, Any]]] = {
    "apex": {
        "apex": {},
        "apex._autocast_utils": _exports(apex, _APEX_AUTOCAST),
        "apex.normalization": _exports(apex, _APEX_MODULES),
        "apex.normalization.fused_layer_norm": _exports(apex, _APEX_NORMALIZATION),
        "apex.contrib": {},
        "apex.contrib.layer_norm": _exports(apex, ["FastLayerNorm"]),
        "apex.contrib.layer_norm.layer_norm": _exports(apex, _APEX_CONTRIB),
    },
    "fast_layer_norm": {"fast_layer_norm": _exports(fast_layer_norm)},
    "fused_layer_norm_cuda": {"fused_layer_norm_cuda": _exports(fused_layer_norm_cuda)},
    "dropout_layer_norm": {"dropout_layer_norm": _exports(dropout_layer_norm)},
    "lightop": {"lightop": _exports(lightop)},
    "vllm": {"vllm": {}, "vllm._custom_ops": _exports(vllm)},
    "intel_extension_for_pytorch": {
        "intel_extension_for_pytorch": {},
        "intel_extension_for_pytorch.llm": {},
        "intel_extension_for_pytorch.llm.functional": _exports(ipex),
    },
    "flash_attn": {
        "flash_attn": {},
        "flash_attn.ops": {},
        "flash_attn.ops.triton": {},
        "flash_attn.ops.triton.layer_norm": _exports(flash_attn),
    },
    "mamba_ssm": {
        "mamba_ssm": {},
        "mamba_ssm.ops": {},
        "mamba_ssm.ops.triton": {},
        "mamba_ssm.ops.triton.layer_norm": _exports(mamba_ssm, ["RMSNorm", "layer_norm_fn", "rms_norm_fn"]),
        "mamba_ssm.ops.triton.layernorm_gated": {
            "LayerNorm": mamba_ssm.LayerNormGated,
            "RMSNorm": mamba_ssm.RMSNormGated,
            **_exports(mamba_ssm, ["layernorm_fn", "rmsnorm_fn"]),
        },
    },
    "fla": {  # its later releases keep the same files in `modules.norm`
        "fla": {},
        "fla.modules": _exports(fla, [*_FLA_MODULES, "L2Norm"]),
        "fla.modules.norm": _exports(fla, [*_FLA_MODULES, "L2Norm", "LayerNormGated", "RMSNormGated"]),
        **{f"fla.modules.{file}": exports for file, exports in _FLA_FILES.items()},
        **{f"fla.modules.norm.{file}": exports for file, exports in _FLA_FILES.items()},
    },
    "flashinfer": {"flashinfer": _exports(flashinfer), "flashinfer.norm": _exports(flashinfer)},
}
# These libraries are known for their attention and scan kernels, which we do not supply. So `find_spec` must not
# report their stand-ins: transformers, for one, takes a spec as proof of the kernels.
_KERNEL_LIBRARIES = ("flash_attn", "mamba_ssm", "fla", "flashinfer")

_ABSENT = object()
_changes: list[tuple[dict[str, Any], str, Any, Any]] = []  # namespace, key, the old value and ours


def _put(namespace: dict[str, Any], key: str, value: Any) -> None:
    old = namespace.get(key, _ABSENT)
    if old is not value:
        _changes.append((namespace, key, old, value))
        namespace[key] = value


_unfiltered_find_spec = importlib.util.find_spec


def _find_spec(name: str, package: str | None = None) -> ModuleSpec | None:
    """Replaces `importlib.util.find_spec`, which has no way to answer None for a module that is in `sys.modules`."""
    spec = _unfiltered_find_spec(name, package)
    return None if spec is not None and spec.loader_state is _ABSENT else spec


def _stand_in(name: str, is_package: bool, failure: Exception) -> ModuleType:
    """An empty module. It has a spec, without which `find_spec` raises, and no metadata, so no version check passes."""
    spec = ModuleSpec(name, None, is_package=is_package)
    real = None
    with contextlib.suppress(ImportError):
        real = importlib.util.find_spec(name)
    if real is not None:
        if real.submodule_search_locations is not None:  # the rest of a package may still work
            spec.submodule_search_locations = list(real.submodule_search_locations)
        lacks_only_kernels = isinstance(failure, ModuleNotFoundError) and failure.name in _LIBRARIES
        if not lacks_only_kernels:
            warnings.warn(
                f"fused_norm.compat: {name} is installed but fails to import ({failure!r}); "
                "it will hold only what fused_norm supplies.",
                RuntimeWarning,
                stacklevel=4,
            )
    elif name in _KERNEL_LIBRARIES:
        spec.loader_state = _ABSENT
        # torch.compile folds a call of the original into a constant, and could not trace ours.
        _put(vars(importlib.util), "find_spec", torch.compiler.assume_constant_result(_find_spec))
    return importlib.util.module_from_spec(spec)


def _load(name: str, is_package: bool) -> ModuleType:
    """The real module if it imports, or else a stand-in."""
    try:
        module = importlib.import_module(name)
    except Exception as failure:  # an extension built for another torch fails in many ways
        module = _stand_in(name, is_package, failure)
        _put(sys.modules, name, module)
    parent, _, child = name.rpartition(".")
    if parent and child not in vars(sys.modules[parent]):
        _put(vars(sys.modules[parent]), child, module)
    return module


def install(*names: str) -> None:
    """Makes the named libraries' norms ours for every later import in this process.

    A library that is really installed is imported, and only its norms are replaced.
    """
    known = ", ".join(map(repr, _LIBRARIES))
    if not names:
        raise TypeError(f"install needs the name of at least one library among {known}")
    for name in names:
        if not isinstance(name, str) or name not in _LIBRARIES:
            raise ValueError(f"each name must be one of {known}, got {name!r}")

    supplied = {module: exports for name in names for module, exports in _LIBRARIES[name].items()}
    packages = {module.rpartition(".")[0] for module in supplied}
    # Every import comes first: a real module that copied one of our names would keep it after `uninstall`.
    modules = {}
    for module in supplied:
        modules[module] = _load(module, module in packages)
    for module, exports in supplied.items():
        namespace = vars(modules[module])
        # These libraries' own classes call the functions that we replace. They must stay, because a block chooses
        # between RMSNorm and LayerNorm by `isinstance`, with the class that it imported before we came.
        keeps_classes = module.partition(".")[0] in _KERNEL_LIBRARIES
        for key, value in exports.items():
            if not (keeps_classes and isinstance(namespace.get(key), type)):
                _put(namespace, key, value)


def uninstall() -> None:
    """Undoes every `install`. Whatever was imported with `from ... import` in the meantime stays ours."""
    while _changes:
        namespace, key, old, ours = _changes.pop()
        if namespace.get(key) is ours:
            if old is _ABSENT:
                del namespace[key]
            else:
                namespace[key] = old
