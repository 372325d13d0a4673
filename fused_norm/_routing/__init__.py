"""How a call reaches `_core` from autograd, the compilers, the transforms and the tensor subclasses."""

from . import saved_ops  # noqa: F401, since importing it registers them
