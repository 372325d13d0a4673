"""The fused forms, as arguments of `make_case` for an input of shape (samples, tokens, heads, width)."""

from cases import BF16, make_case

# The leading sizes of a parameter that varies in each way. None stands for the input's own size.
PATTERNS = {
    "head": (1, 1, None),
    "sample": (None, 1, 1),
    "frame": (None, None, 1),
    "position": (1, None, 1),
    "token": (None, None, None),
    "sample_and_head": (None, 1, None),  # not one run of dimensions, so it is expanded first
}


def varying(pattern, shape, scalar=False):
    leading = (size or full for size, full in zip(PATTERNS[pattern], shape, strict=False))
    return (*leading, 1 if scalar else shape[-1])


# A parameter's entry names its pattern, and the entry of a tensor of the input's shape is True.
FORMS = {
    "silu_last": {"gate": True},
    "sigmoid_last": {"gate": True, "activation": "sigmoid"},
    "silu_first": {"gate": True, "gate_first": True},
    "sigmoid_first": {"gate": True, "gate_first": True, "activation": "sigmoid"},
    "gate_last_per_head": {"gate": True, "weight": "head", "bias": "head"},
    "gate_first_per_head": {"gate": True, "gate_first": True, "weight": "head"},
    "per_head": {"weight": "head"},
    "adaln_per_sample": {"weight": "sample", "bias": "sample", "zero_centered": True},
    "adaln_per_token": {"weight": "token", "bias": "token", "zero_centered": True},
    "layer_scale": {"residual": True, "multiplier": True},
    "dit_per_sample": {"residual": True, "multiplier": "sample", "weight": "sample", "bias": "sample"},
    "dit_per_token": {"residual": True, "multiplier": "token", "weight": "token", "bias": "token"},
    "dit_mixed": {"residual": True, "multiplier": "sample", "weight": "token", "bias": "token"},
    "drop_path": {"residual": True, "multiplier": "sample", "scalar": True},
    "addend": {"addend": True},
}
# Between them, these have every stage.
MAIN_FORMS = ("gate_last_per_head", "silu_first", "dit_per_sample", "dit_per_token", "drop_path", "addend")


def fused_case(backend, norm, form, shape, dtype=BF16, *, other=None, **changes):
    """`form` is a name in FORMS, or such an entry. `other` is the dtype of the gate, the residual or the addend."""
    given = {**(FORMS[form] if isinstance(form, str) else form), **changes}
    scalar = given.pop("scalar", False)
    for name, value in given.items():
        if name in ("gate", "residual", "addend") and value is True:
            given[name] = other or dtype
        elif name in ("weight", "bias", "multiplier") and isinstance(value, str):
            given[name] = varying(value, shape, scalar and name == "multiplier")
        elif name == "multiplier" and value is True and scalar:
            given[name] = (1,)
    return make_case(backend, norm, shape, dtype, **given)
