"""The norms on plain tensors, without autograd. Nothing here imports from the rest of the package."""
