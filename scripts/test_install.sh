#!/usr/bin/env bash
# Tests the fused_norm that is installed for the `python` on PATH. It must have CUDA kernels, but needs no GPU.
set -euo pipefail

# In the checkout, Python would import the source folder.
empty=$(mktemp -d)
trap 'rmdir "$empty"' EXIT
cd "$empty"
export FUSED_NORM_BACKEND=native # else a module that does not load would pass, on the reference

fused-norm info
fused-norm check

# Importing the package imports torch first, so the other order loads the module from its file.
python - <<'PYTHON'
import importlib.machinery
import importlib.util
import sys

folders = importlib.util.find_spec("fused_norm").submodule_search_locations
spec = importlib.machinery.PathFinder.find_spec("fused_norm._C", folders)
module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
assert module.cuda_build(), "the module has no CUDA kernels"
module.cuda_unavailable_reason(0)  # starts our CUDA runtime before torch's
assert "torch" not in sys.modules

import torch

import fused_norm

input = torch.randn(512, 1024, device="cuda" if torch.cuda.is_available() else "cpu")
torch.testing.assert_close(fused_norm.layer_norm(input, 1024), torch.nn.functional.layer_norm(input, (1024,)))
print("The module also works when it is loaded before torch.")
PYTHON
