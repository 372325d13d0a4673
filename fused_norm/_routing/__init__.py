"""How a call reaches `_core` from autograd, the compilers, the transforms and the tensor subclasses."""
