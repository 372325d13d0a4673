"""`fused_norm.compat` imports each stand-in on first use."""

import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from fused_norm import compat

FIRST_USE = """
import sys, torch
from fused_norm import compat

def loaded():
    return [name for name in compat.__all__ if f"fused_norm.compat.{name}" in sys.modules]

assert set(compat.__all__) <= set(dir(compat)) and loaded() == [], loaded()
compat.install("vllm")
assert compat.tgi.FastRMSNorm and loaded() == ["tgi", "vllm"], loaded()
norm = torch.compile(lambda x: compat.flash_attn.rms_norm_fn(x, None, None, eps=0.0), backend="eager", fullgraph=True)
assert norm(torch.full((1, 4), 2.0)).tolist() == [[1.0] * 4]
"""


def test_only_what_is_used_is_imported_even_in_a_compiled_function():
    root = Path(compat.__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", FIRST_USE], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_stand_in_is_an_attribute():
    modules = {found.name for found in pkgutil.iter_modules(compat.__path__) if not found.name.startswith("_")}
    assert set(compat.__all__) == modules | {"install", "uninstall"}
    assert all(getattr(compat, name) is sys.modules[f"fused_norm.compat.{name}"] for name in modules)
    with pytest.raises(AttributeError, match="no attribute 'liger'"):
        compat.liger  # noqa: B018
