"""The dropout seed, and the mask of csrc/philox.h in torch ops."""

import math

import torch
from torch import Tensor

_LOW_WORD = 0xFFFFFFFF
_COLUMNS_PER_DRAW = 8


def draw_seed(input: Tensor) -> Tensor:
    """Drawn on the device: a seed drawn on the host would be frozen into a CUDA graph."""
    return torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=input.device)


def _philox(counter: list[Tensor], seed: Tensor) -> list[Tensor]:
    """Philox4x32-10 on 32-bit words held in int64, whose products wrap to the right bits."""
    word, key0, key1 = counter, seed & _LOW_WORD, (seed >> 32) & _LOW_WORD
    for _ in range(10):
        product0, product1 = word[0] * 0xD2511F53, word[2] * 0xCD9E8D57
        mixed = ((product1 >> 32) ^ word[1] ^ key0, product1, (product0 >> 32) ^ word[3] ^ key1, product0)
        word = [part & _LOW_WORD for part in mixed]
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return word


def multipliers(seed: Tensor, like: Tensor, dims: int, p: float) -> Tensor:
    """0 for each dropped element of `like` and 1 / (1 - p) for the others; rows are its last `dims` dimensions."""
    rows, width = math.prod(like.shape[:-dims]), math.prod(like.shape[-dims:])
    row = torch.arange(rows, device=like.device)[:, None]
    draw = torch.arange(-(-width // _COLUMNS_PER_DRAW), device=like.device)
    words = _philox([draw, row & _LOW_WORD, row >> 32, torch.zeros_like(draw)], seed)
    bits = torch.stack([half for word in words for half in (word & 0xFFFF, word >> 16)], dim=-1).flatten(1)
    threshold = min(int(p * 65536 + 0.5), 65535)  # p is rounded to this many 65536ths, in the factor too
    kept = bits[:, :width] >= threshold
    return kept.reshape(like.shape).to(like.dtype) * (65536 / (65536 - threshold))
