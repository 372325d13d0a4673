"""A diffusers DiT block, rewritten so that each AdaLN is one kernel and the second also does the gated residual add.

python examples/dit_block.py
"""

import copy

import torch
from diffusers.models.attention import BasicTransformerBlock
from torch import Tensor

import fused_norm

HEADS, HEAD_WIDTH, CLASSES = 4, 32, 10
BATCH, TOKENS, WIDTH = 3, 16, HEADS * HEAD_WIDTH


class FusedBlock(BasicTransformerBlock):
    """The block as DiTTransformer2DModel builds it. It keeps the original's parameters and state dict."""

    def forward(self, x: Tensor, timestep: Tensor, class_labels: Tensor) -> Tensor:
        ada = self.norm1
        modulation = ada.linear(ada.silu(ada.emb(timestep, class_labels, hidden_dtype=x.dtype)))
        # Six views of shape (batch, 1, width). The kernels read each sample's row where it lies.
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation[:, None].chunk(6, dim=-1)
        width = x.shape[-1]

        # y = norm(x) * (1 + scale) + shift
        y = fused_norm.layer_norm(x, width, scale, shift, ada.norm.eps, zero_centered=True)
        # x = x + gate * attention(y), and then y = norm(x) * (1 + mlp_scale) + mlp_shift
        y, x = fused_norm.add_layer_norm(
            self.attn1(y), x, width, mlp_scale, mlp_shift, self.norm3.eps, multiplier=gate, zero_centered=True
        )
        # In a stack of blocks, the next block's first norm can take this add in the same way.
        return x + mlp_gate * self.ff(y)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    options = {"norm_type": "ada_norm_zero", "num_embeds_ada_norm": CLASSES, "norm_elementwise_affine": False}
    original = BasicTransformerBlock(WIDTH, HEADS, HEAD_WIDTH, activation_fn="gelu-approximate", **options)
    original.to(device).eval()  # in training mode, it drops class labels at random
    fused = copy.deepcopy(original)
    fused.__class__ = FusedBlock

    x, grad_output = torch.randn(2, BATCH, TOKENS, WIDTH, device=device)
    timestep, class_labels = (torch.randint(count, (BATCH,), device=device) for count in (1000, CLASSES))
    results = []
    for block in (fused, original):
        leaves = {"input": x.detach().requires_grad_(), **dict(block.named_parameters())}
        output = block(leaves["input"], timestep=timestep, class_labels=class_labels)
        output.backward(grad_output)
        results.append({"output": output.detach(), **{name: leaf.grad for name, leaf in leaves.items()}})

    ours, theirs = results
    worst = max(float((ours[name] - value).norm() / value.norm()) for name, value in theirs.items())
    assert worst < 1e-5, worst
    print(f"The output and {len(theirs) - 1} gradients on {device} match diffusers: largest relative error {worst:.1e}")


if __name__ == "__main__":
    main()
