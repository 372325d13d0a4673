"""transformers and diffusers beside the stand-ins for libraries whose attention and scan kernels they look for."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

LIBRARIES = ("flash_attn", "mamba_ssm", "fla", "flashinfer")
SMALL = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2}
ATTENTION = {**SMALL, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
MODELS = {
    "Llama": ATTENTION,
    "Mamba2": {**SMALL, "num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 4},
    "Qwen3Next": {
        **ATTENTION,
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    },
}


def import_models():
    import transformers
    from diffusers import DiTTransformer2DModel

    names = [name for name in MODELS if hasattr(transformers, f"{name}Model")]  # Qwen3Next came with 4.57
    return {name: getattr(transformers, f"{name}Model") for name in names}, DiTTransformer2DModel


def run_models(order):
    from unittest import mock

    import torch

    from fused_norm import compat

    if order == "import_first":
        import_models()
    compat.install(*LIBRARIES)
    language_models, diffusion_model = import_models()

    import diffusers.utils.import_utils as diffusers_checks
    import transformers.utils.import_utils as checks

    with mock.patch.object(checks, "is_torch_cuda_available", lambda: True):  # without a GPU they all say no
        for name in ("flash_attn_2", "flash_attn_4", "mamba_ssm", "mamba_2_ssm", "flash_linear_attention"):
            if check := getattr(checks, f"is_{name}_available", None):
                assert not getattr(check, "__wrapped__", check)(), name  # not a cached answer
    assert not any(diffusers_checks._is_package_available(name)[0] for name in LIBRARIES)

    results = []
    for name, kind in language_models.items():
        results.append(kind(kind.config_class(**MODELS[name]))(torch.randint(32, (2, 6))).last_hidden_state)
    model = diffusion_model(num_attention_heads=2, attention_head_dim=8, num_layers=1, sample_size=4)
    results.append(model(torch.randn(1, 4, 4, 4), torch.tensor([1]), torch.tensor([1])).sample)
    for result in results:
        assert result.isfinite().all()
        result.sum().backward()


@pytest.mark.exhaustive
@pytest.mark.parametrize("order", ["install_first", "import_first"])
def test_their_models_import_and_run(order):
    """In a process of its own, since both libraries remember what they found."""
    if not all(importlib.util.find_spec(name) for name in ("transformers", "diffusers")):
        pytest.skip("needs transformers and diffusers")
    if any(importlib.util.find_spec(name) for name in LIBRARIES):
        pytest.skip("one of the replaced libraries is really installed")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    done = subprocess.run([sys.executable, __file__, order], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    run_models(sys.argv[1])
