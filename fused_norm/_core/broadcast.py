"""How parameters vary from row to row, and which of them must be expanded before the kernels can take them.

The kernels take a parameter that varies along no leading dimension, along all of them, or along one run of them that
is the same for the whole call. `Operands::how_it_varies` in the binding has the same rule.
"""

from torch import Tensor

from .call import MAX_COUNTED_ROWS, PARAMETERS, Options, Tensors, row_count

Pattern = tuple[bool, ...]  # whether it varies along each leading dimension of a size other than 1, the groups last


def _is_scalar(parameter: Tensor, options: Options) -> bool:
    return all(size == 1 for size in parameter.shape[-len(options.shape) :])


def _patterns(rows: Tensor, tensors: Tensors, options: Options) -> dict[str, Pattern]:
    """Of the parameters that vary."""
    dims, patterns = len(options.shape), {}
    has_groups = options.group_size not in (None, rows.shape[-1])
    for name in PARAMETERS:
        if (parameter := tensors.get(name)) is not None:
            sizes = parameter.shape[:-dims] or [1] * (rows.dim() - dims)
            pattern = [size != 1 for size, full in zip(sizes, rows.shape[:-dims], strict=True) if full != 1]
            pattern += [not _is_scalar(parameter, options)] * has_groups
            if any(pattern):
                patterns[name] = tuple(pattern)
    return patterns


def _can_be_sets(pattern: Pattern, rows: Tensor, options: Options) -> bool:
    is_one_run = all(pattern[pattern.index(True) :][: sum(pattern)])
    return is_one_run and row_count(rows, options) <= MAX_COUNTED_ROWS


def vary_alike(rows: Tensor, tensors: Tensors, options: Options) -> bool:
    """Whether the same sets describe every parameter that varies, as a backward from the output needs."""
    patterns = set(_patterns(rows, tensors, options).values())
    return len(patterns) <= 1 and all(_can_be_sets(pattern, rows, options) for pattern in patterns)


def expand_for_kernels(rows: Tensor, tensors: Tensors, options: Options) -> Tensors:
    """Views, by name, that take the place of the parameters which the kernels cannot take."""
    dims, expanded = len(options.shape), {}
    multiplier = tensors.get("multiplier")
    if multiplier is not None and multiplier.shape[-dims:] != options.shape and not _is_scalar(multiplier, options):
        expanded["multiplier"] = multiplier.expand(*multiplier.shape[:-dims], *options.shape)
    tensors = {**tensors, **expanded}
    partial = {name: pattern for name, pattern in _patterns(rows, tensors, options).items() if not all(pattern)}
    kept = next((pattern for pattern in partial.values() if _can_be_sets(pattern, rows, options)), None)
    for name, pattern in partial.items():
        if pattern != kept:
            # Each group is a row, so a scalar cannot stand for several of them.
            row = tensors[name].shape[-dims:] if options.group_size is None else options.shape
            expanded[name] = tensors[name].expand(*rows.shape[:-dims], *row)
    return expanded
