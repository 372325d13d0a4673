"""A block for serving: one in-place call adds into the residual stream and normalizes it, and allocates nothing.

Another does the norms of q and k and their rotary embedding, in place in the packed projection. For an FP8 model, the
first can also quantize the norm for the matmul that follows.

python examples/serve.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fused_norm

WIDTH, LAYERS, TOKENS, EPS = 512, 4, 5, 1e-6


class Block(nn.Module):
    """The feed-forward half of a Llama layer. Attention takes the same pair and returns the same pair."""

    def __init__(self) -> None:
        super().__init__()
        self.norm_weight = nn.Parameter(torch.ones(WIDTH))
        self.gate_up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def mlp(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        fused_norm.add_rms_norm_(x, residual, WIDTH, self.norm_weight, EPS)  # residual += x; x = norm(residual)
        return self.mlp(x), residual


def check_rotary(x: Tensor) -> None:
    """Qwen3's attention, up to the point where q, k and v go to the attention kernel."""
    query_heads, key_heads, head = 4, 2, 128
    # Once, when the model loads: a weight for each head of q and k, and each position's cosines and sines.
    q_weight, k_weight = 1 + torch.rand(2, head).to(x)
    weight = torch.cat([q_weight.expand(query_heads, head), k_weight.expand(key_heads, head)])[None]
    angles = torch.outer(torch.arange(4096), 1e6 ** torch.linspace(0, -1, head // 2 + 1)[:-1])
    cos, sin = angles.cos().to(x), angles.sin().to(x)

    qkv = nn.Linear(WIDTH, (query_heads + 2 * key_heads) * head).to(x)(x).view(len(x), -1, head)
    qk, positions = qkv[:, : query_heads + key_heads], torch.randint(4096, (len(x), 1), device=x.device)
    a, b = (F.rms_norm(qk.float(), (head,), eps=EPS) * weight).chunk(2, -1)
    expected = torch.cat([a * cos[positions] - b * sin[positions], a * sin[positions] + b * cos[positions]], -1)

    fused_norm.rotary_rms_norm(qk, cos, sin, head, weight, EPS, positions=positions, out=qk)
    torch.testing.assert_close(qk, expected.to(x))
    print(f"q and k, normalized and rotated in place in a qkv of {tuple(qkv.shape)}, match plain PyTorch")


def check_fp8_output(x: Tensor, residual: Tensor, weight: Tensor) -> None:
    """DeepSeek-V3's format: e4m3 values, with an fp32 scale for each 128 of them."""
    expected = F.rms_norm(residual + x, (WIDTH,), weight.float(), EPS)
    # cuBLASLt's GEMM for this format needs a multiple of 4 rows. A server would keep its buffers padded, and not copy.
    tokens = len(x)
    x, residual = (F.pad(rows, (0, 0, 0, -tokens % 4)) for rows in (x, residual))
    values, scales, _, _ = fused_norm.quantized_rms_norm(
        x, WIDTH, weight, EPS, format="fp8_1x128", residual=residual, inplace=True
    )
    # On an H100, take F.scaled_mm(...)[:tokens]. Here the scales are multiplied out, which works on any device.
    restored = (values.float() * scales.repeat_interleave(128, dim=1))[:tokens]
    torch.testing.assert_close(restored, expected, rtol=0.07, atol=1e-3)
    print(f"The last norm in FP8: {tuple(values.shape)} values and {tuple(scales.shape)} scales match plain PyTorch")


@torch.inference_mode()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    blocks = [Block().to(device, torch.bfloat16) for _ in range(LAYERS)]
    embeddings = torch.randn(TOKENS, WIDTH, device=device, dtype=torch.bfloat16)

    # The residual stream may be wider than the activations, which keeps a deep model's sums from losing bits.
    x, residual = embeddings.clone(), torch.zeros_like(embeddings, dtype=torch.float32)
    for block in blocks:
        x, residual = block(x, residual)
    fused = residual + x

    unfused = embeddings.float()
    for block in blocks:
        unfused = unfused + block.mlp(F.rms_norm(unfused, (WIDTH,), block.norm_weight.float(), EPS).bfloat16())
    torch.testing.assert_close(fused, unfused, rtol=0, atol=0.01)
    print(f"{LAYERS} blocks on {device} match plain PyTorch: largest difference {(fused - unfused).abs().max():.1e}")

    check_rotary(x)
    check_fp8_output(x, residual, torch.ones(WIDTH, device=device, dtype=torch.bfloat16))


if __name__ == "__main__":
    main()
