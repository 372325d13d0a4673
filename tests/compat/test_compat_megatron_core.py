"""A small megatron-core GPT, on the CPU."""

import contextlib
import importlib.metadata
from unittest import mock

import pytest
import torch
from backends import running_on
from test_docs import ROOT, samples

from fused_norm.compat.megatron import FusedNorm

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore")]

WIDTH, VOCABULARY, LENGTH = 32, 64, 8


@pytest.fixture(scope="module", autouse=True)
def _one_rank():
    try:
        importlib.metadata.version("megatron-core")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs megatron-core: pip install --no-deps megatron-core==0.16.1")
    from megatron.core import parallel_state, tensor_parallel

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    # Attention asks CUDA for a scratch buffer and for the state of its dropout, even with the model on the CPU.
    tracker = mock.Mock(fork=contextlib.nullcontext)
    with (
        mock.patch.object(torch.cuda, "current_device", lambda: "cpu"),
        mock.patch.object(tensor_parallel, "get_cuda_rng_tracker", lambda: tracker),
        torch.compiler.set_stance("force_eager"),
    ):
        yield
    parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()


def build(normalization, fused, **settings):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig, transformer_block
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    config = TransformerConfig(
        num_layers=2,
        hidden_size=WIDTH,
        num_attention_heads=2,
        normalization=normalization,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        **settings,
    )
    norm = FusedNorm if fused else WrappedTorchNorm
    spec = get_gpt_layer_local_spec(qk_layernorm=True)
    layer, attention = spec.submodules, spec.submodules.self_attention.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = attention.q_layernorm = attention.k_layernorm = norm
    torch.manual_seed(0)
    with mock.patch.object(transformer_block, "LayerNormImpl", norm):
        return GPTModel(config, spec, VOCABULARY, LENGTH)


def train(model):
    tokens = torch.randint(VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    positions, mask = torch.arange(LENGTH).expand(2, -1), torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.2), []
    for _ in range(4):
        optimizer.zero_grad()
        loss = model(tokens, positions, mask, labels=tokens.roll(-1, 1)).mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("options", [False, True], ids=["plain", "zero_centered_and_memory_efficient"])
def test_gpt_trains_as_with_the_norms_of_torch(normalization, options):
    baseline = build(normalization, fused=False)
    model = build(normalization, fused=True, layernorm_zero_centered_gamma=options, memory_efficient_layer_norm=options)
    with running_on("cpu") as backend:
        losses = train(model)
    assert losses == pytest.approx(train(baseline), rel=1e-5) and losses[-1] < losses[0]

    norms = {name: module for name, module in model.named_modules() if isinstance(module, FusedNorm)}
    assert len(norms) == 9 and backend.calls == 2 * len(norms) * len(losses)
    for name, norm in norms.items():
        expected = baseline.get_submodule(name).weight - int(options)
        assert norm.weight.ne(1 - options).any()
        torch.testing.assert_close(norm.weight, expected, rtol=0, atol=1e-6)


def test_the_manual_s_recipe_replaces_every_norm(monkeypatch):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig, transformer_block

    monkeypatch.setattr(transformer_block, "LayerNormImpl", transformer_block.LayerNormImpl)  # which the recipe sets
    (recipe,) = (code for code in samples(ROOT / "docs" / "migration.md") if "get_gpt_layer_local_spec" in code)
    exec(recipe, names := {})
    config = TransformerConfig(
        num_layers=1, hidden_size=WIDTH, num_attention_heads=2, normalization="RMSNorm", use_cpu_initialization=True
    )
    model = GPTModel(config, names["spec"], VOCABULARY, LENGTH)
    norms = {name.rpartition(".")[2]: module for name, module in model.named_modules() if name.endswith("layernorm")}
    del norms["pre_cross_attn_layernorm"]  # an identity in GPT
    assert norms.keys() == {f"{place}_layernorm" for place in ("input", "q", "k", "pre_mlp", "final")}
    assert all(isinstance(norm, FusedNorm) for norm in norms.values())


def test_rms_norm_takes_sequence_parallelism_which_the_fallback_refuses():
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.spec_utils import build_module
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    config = TransformerConfig(
        num_layers=1,
        hidden_size=WIDTH,
        num_attention_heads=2,
        normalization="RMSNorm",
        tensor_model_parallel_size=2,
        sequence_parallel=True,
    )
    assert build_module(FusedNorm, config=config, hidden_size=WIDTH, eps=1e-5).weight.sequence_parallel
    with pytest.raises(AssertionError, match="sequence parallel"):
        build_module(WrappedTorchNorm, config=config, hidden_size=WIDTH, eps=1e-5)
