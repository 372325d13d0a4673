"""Norms and checks that the tests of `convert` share."""

import copy
import io

import torch
from stack_cases import WIDTH, randomized
from torch import nn

import fused_norm


def converted_pair(original, **options):
    """Returns a converted copy, and the original."""
    converted = copy.deepcopy(randomized(original))
    report = fused_norm.convert(converted, **options)
    assert report.converted and not report.skipped, str(report)
    return converted, original


def reloaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class GemmaStyle(nn.Module):
    """It does part of its work in a method and a property, and has a setting on its class."""

    offset = 1.0

    def __init__(self, width=WIDTH):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.zeros(width)), 1e-6

    @property
    def factor(self):
        return self.offset + self.weight.float()

    def _norm(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return (self._norm(x.float()) * self.factor).type_as(x)


class PermutingNorm(nn.LayerNorm):
    """Channels first, in the way of timm and ConvNeXt: it moves the channels last and back."""

    channels_first = True

    def forward(self, x):
        if not self.channels_first:
            return super().forward(x)
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ReducingNorm(nn.Module):
    """Channels first, in the way of VitDet: it reduces over dimension 1 where that lies."""

    def __init__(self, width=WIDTH):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1, width, 1, 1))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6) * self.gain
