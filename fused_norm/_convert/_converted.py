"""What a converted module is: the same object, moved to a subclass whose forward follows a recipe.

A forward set on the instance would stay bound to it in DataParallel's replicas. Pickles hold the recipe and name
`blank` by its path, so neither may change: a recipe may only gain keys that are optional.

    subtract_mean, zero_centered   as in `Options`
    weight, bias                   the attributes that hold them, or None
    absent                         the parameters that were None
    eps, eps_attribute             the value, and the attribute to read it from if there is one
    shape                          of a row when converted; None if the module takes any width
    keeps_layout                   whether a permuted input gives an output that is permuted alike
    forms                          (output dtype, rounding) by `dtypes_key`, and by `autocast_key` where that differs;
                                   None if the module's own forward must serve
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._core.arguments import is_number
from .._core.call import FLOAT32_EPS, Options, Tensors
from .._core.torch_private import any_autocast
from .._module_hooks import refuse_script
from .._routing import route
from ._specimen import FORWARD_ATTRIBUTES, Doubt, is_own_forward

Recipe = dict[str, Any]
Form = tuple[str, str]

DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
# The last is T5's, given an input wider than its weight: the normalized value is rounded to the output's dtype.
ROUNDINGS = ("once", "before_weight", "to_output_before_weight")
DEFAULT_EPS = FLOAT32_EPS  # what eps=None means to nn.RMSNorm


def dtypes_key(input_dtype: torch.dtype, parameter_dtype: torch.dtype) -> str:
    return DTYPE_NAMES.get(input_dtype, "other") + " " + DTYPE_NAMES.get(parameter_dtype, "other")


def autocast_key(key: str, device_type: str, dtype: torch.dtype) -> str:
    return key + " " + device_type + " " + DTYPE_NAMES.get(dtype, "other")


def serves(recipe: Recipe, dtype: torch.dtype) -> bool:
    """Whether the kernels take the calls of a model that is all in `dtype`."""
    return recipe["forms"].get(dtypes_key(dtype, dtype)) is not None


def compute(
    forward: Callable[..., Tensors],
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: tuple[int, ...],
    eps: float,
    recipe: Recipe,
    form: Form,
) -> Tensor:
    """`forward` is the route's or the reference's."""
    out_dtype, rounding = _DTYPES[form[0]], form[1]
    options = Options(shape, recipe["subtract_mean"], eps, recipe["zero_centered"], rounding == "before_weight")
    if rounding != "to_output_before_weight":
        return forward({"input": input, "weight": weight, "bias": bias}, {"output": out_dtype}, options)["output"]
    output = forward({"input": input}, {"output": out_dtype}, options)["output"]
    if weight is not None:
        output = output * (weight + 1 if recipe["zero_centered"] else weight)
    return output if bias is None else output + bias


def _form(recipe: Recipe, input: Tensor, parameter_dtype: torch.dtype) -> Form | None:
    key, forms = dtypes_key(input.dtype, parameter_dtype), recipe["forms"]
    if any_autocast():
        kind = "cuda" if input.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind):
            return forms.get(autocast_key(key, kind, torch.get_autocast_dtype(kind)), forms.get(key))
    return forms.get(key)


def _follow(recipe: Recipe | None, module: nn.Module, input: Any) -> Tensor | None:
    """Returns None for a call unlike those that were tried when the module was converted."""
    if recipe is None or not isinstance(input, Tensor) or input.is_nested or not (input.is_cuda or input.is_cpu):
        return None
    for name in recipe["absent"]:
        if getattr(module, name, None) is not None:
            return None
    weight = None if recipe["weight"] is None else getattr(module, recipe["weight"])
    bias = None if recipe["bias"] is None else getattr(module, recipe["bias"])
    if weight is None and recipe["weight"] is not None:
        return None
    if route.uses_torch_ops({"input": input, "weight": weight, "bias": bias}):
        return None  # its own are as good as the reference's, and ONNX has a single op for torch's
    parameter = bias if weight is None else weight
    if parameter is None:
        shape, parameter_dtype = recipe["shape"] or tuple(input.shape[-1:]), torch.float32
    else:
        shape, parameter_dtype = tuple(parameter.shape), parameter.dtype
        if bias is not None and (bias.dtype != parameter_dtype or bias.shape != shape):
            return None
    eps = recipe["eps"] if recipe["eps_attribute"] is None else getattr(module, recipe["eps_attribute"])
    if eps is None and recipe["eps"] == DEFAULT_EPS:
        eps = DEFAULT_EPS
    form = _form(recipe, input, parameter_dtype)
    if form is None or not is_number(eps):  # torch.compile takes a numpy scalar for an array
        return None
    if len(shape) == 0 or shape[-1] == 0 or tuple(input.shape[-len(shape) :]) != shape:
        return None
    output = compute(route.forward, input, weight, bias, shape, eps, recipe, form)
    if recipe["keeps_layout"] and not input.is_contiguous():  # the model may permute it back and take a view
        alike = torch.empty_like(input, dtype=output.dtype)
        return output if alike.is_contiguous() else alike.copy_(output)
    return output


@functools.cache
def _subclass(original: Any) -> Any:
    input_name = list(inspect.signature(original.forward).parameters)[1]

    @functools.wraps(original.forward, updated=())
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        output = None
        if len(args) + len(kwargs) == 1:
            output = _follow(self._fused_norm_recipe, self, args[0] if args else kwargs.get(input_name))
        return original.forward(self, *args, **kwargs) if output is None else output

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        if type(self) is not subclass:
            return original.__reduce_ex__(self, protocol)
        return blank, (original,), self.__getstate__()

    forward.__name__ = "forward"  # a bound method is pickled by this name
    # Libraries find norms by the class's name, and torch.fx finds its leaves by the class's module.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__, "__doc__": original.__doc__}
    methods = {"forward": forward, "__reduce_ex__": __reduce_ex__, "__prepare_scriptable__": refuse_script}
    subclass = type(original)(original.__name__, (original,), {**names, **methods, "_fused_norm_recipe": None})
    return subclass


def blank(original: type) -> nn.Module:
    """An instance for pickle or deepcopy to fill."""
    return object.__new__(_subclass(original))


def is_converted(module: nn.Module) -> bool:
    forward = inspect.getattr_static(type(module), "forward")  # TorchScript's raises when read from the class
    is_ours = inspect.isfunction(forward) and str(forward.__module__).startswith("fused_norm.")
    return is_ours or "_fused_norm_recipe" in vars(module)


def install(module: nn.Module, recipe: Recipe) -> None:
    original: Any = type(module)
    stale = [name for name in FORWARD_ATTRIBUTES if is_own_forward(module, vars(module).get(name))]
    try:
        module.__class__ = subclass = _subclass(original)
    except Exception as error:
        raise Doubt(f"its class cannot be subclassed ({error})") from None
    vars(module).update({name: subclass.forward.__get__(module) for name in stale}, _fused_norm_recipe=recipe)
