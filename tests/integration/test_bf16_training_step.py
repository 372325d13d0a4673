"""Pretrained models take a training step in bf16, on lean instances alone. `pytest -s` prints their errors."""

import collections
import copy
import re

import pytest
import torch
from backends import HAS_GPU
from model_cases import distance, forward_and_backward, recorded_kernels
from test_pretrained_models import BERT, GPT2, load, loss_after_a_step, norms_of
from torch import nn

import fused_norm
from fused_norm._core import dropout
from fused_norm.compat import megatron

pytestmark = pytest.mark.exhaustive


class SameMaskDropout(nn.Dropout):
    """Dropout in torch ops, with the mask that a fused call would draw in its place, whatever the dtype."""

    def forward(self, x):
        return (x * dropout.multipliers(dropout.draw_seed(x), x.float(), 1, self.p)).to(x.dtype)


class FusedBertOutput(nn.Module):
    """Stands for the module that ends BERT's attention, and for the one that ends its feed-forward half."""

    def __init__(self, plain):
        super().__init__()
        self.dense, self.LayerNorm = plain.dense, plain.LayerNorm
        self.LayerNorm.dropout_p = plain.dropout.p

    def forward(self, hidden_states, residual):
        return self.LayerNorm(self.dense(hidden_states), residual)[0]


def replace(model, path, module):
    parent, _, child = path.rpartition(".")
    setattr(model.get_submodule(parent), child, module)


def load_for_training(name):
    model, prompt = load(name, "cuda" if HAS_GPU else "cpu")
    for path, module in list(model.named_modules()):
        if isinstance(module, nn.Dropout):  # attention's kernel draws its own mask, which may depend on the dtype
            replace(model, path, SameMaskDropout(0 if path.endswith(("attn_dropout", "self.dropout")) else module.p))
    # As in a real batch, there are more rows than the one-shot kernel takes, which depends on the number of SMs.
    sm_count = torch.cuda.get_device_properties(0).multi_processor_count if HAS_GPU else 1
    return model.bfloat16().train(), {key: tokens.repeat(2 * sm_count, 1) for key, tokens in prompt.items()}


def with_norms(plain, kind):
    model = copy.deepcopy(plain)
    for path, norm in norms_of(model).items():
        new = kind(norm.normalized_shape, norm.eps).to(norm.weight)
        new.load_state_dict(norm.state_dict())
        replace(model, path, new)
    return model


def seeded(function, *arguments):
    torch.manual_seed(0)
    return function(*arguments)


def errors(results, truth):
    """Relative errors. The norms' gradients stand apart, since the matrices' would drown them."""
    (_, logits, gradients), (_, true_logits, true_gradients) = results, truth
    assert gradients.keys() == true_gradients.keys()

    def of_gradients(pattern):
        pairs = [(gradients[name], true) for name, true in true_gradients.items() if re.search(pattern, name)]
        sizes = torch.tensor([[(ours - true).norm(), true.norm()] for ours, true in pairs]).norm(dim=0)
        return float(sizes[0] / sizes[1])

    return {
        "logits": distance(logits, true_logits),
        "all gradients": of_gradients(""),
        "norms' weights": of_gradients(r"(LayerNorm|ln_.)\.weight"),
        "norms' biases": of_gradients(r"(LayerNorm|ln_.)\.bias"),
    }


def check_step(model, plain, batch):
    """Holds `model` as near to the fp32 results as `plain` is. Returns the counts of its launches by their instance."""
    theirs = seeded(forward_and_backward, plain, batch)
    plain.zero_grad()
    truth = seeded(forward_and_backward, plain.float(), batch)
    with recorded_kernels() as kernels:
        ours = seeded(forward_and_backward, model, batch)
    found, allowed = errors(ours, truth), errors(theirs, truth)
    print(f"\nloss {ours[0]:.4f}, with torch's norms {theirs[0]:.4f}, in fp32 {truth[0]:.4f}")
    for name, error in found.items():
        print(f"{name}: relative error {error:.1e}, with torch's norms {allowed[name]:.1e}")
    assert all(error < min(1.5 * allowed[name], 0.1) for name, error in found.items())
    assert distance(ours[0], truth[0]) < 0.02
    with recorded_kernels():
        assert seeded(loss_after_a_step, model, batch) < ours[0]

    names = (re.findall(r"\w*(?:Forward|Backward)\w*(?=<)|OneShot|Looping|check_rebuild", name) for name in kernels)
    return collections.Counter(map(" ".join, names))


def test_distilgpt2_with_megatrons_default_norm():
    """Its defaults ask for the one-shot forward at any number of rows, and for the memory-efficient backward."""
    plain, batch = load_for_training(GPT2)
    with pytest.warns(RuntimeWarning, match="memory_efficient keeps the input"):
        launches = check_step(with_norms(plain, megatron.MixedFusedLayerNorm), plain, batch)
    assert launches == {
        "LeanForward OneShot": 13,
        "check_rebuild": 13,
        "LeanFromOutputBackward": 5,
        "LeanBackward": 8,  # these norms have a channel whose weight is too small beside its bias
    }


def test_bert_with_dropout_and_the_add_fused():
    plain, batch = load_for_training(BERT)
    model = with_norms(plain, fused_norm.FastLayerNorm)
    for layer in model.bert.encoder.layer:
        layer.attention.output, layer.output = FusedBertOutput(layer.attention.output), FusedBertOutput(layer.output)
    assert check_step(model, plain, batch) == {
        "LeanDropoutForward Looping": 24,
        "LeanDropoutBackward": 24,
        "LeanForward Looping": 2,  # of the embeddings and the head
        "LeanBackward": 2,
    }
