"""Every check on arrays that users pass in. What leaves here is safe to hand to a back end."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointtfa_fast import progress

MAX_CLASSES = 100_000
MAX_DIM = 16_384

Array = Any
"""A tensor, a NumPy array, or nested lists of numbers."""


def tensor(name: str, value: Array) -> Tensor:
    """A real, dense tensor with no autograd history. It may share the caller's memory."""
    result = value.detach() if isinstance(value, Tensor) else _from_numpy(name, value)
    if result.is_complex() or result.is_quantized or result.layout != torch.strided:
        raise TypeError(
            f"{name} is a {result.layout} tensor of {result.dtype}; pass a dense, real-valued one"
        )
    if result.is_meta:
        raise ValueError(f"{name} is on the meta device and holds no data; pass a real tensor")
    return result.resolve_neg()


def _from_numpy(name: str, value: Array) -> Tensor:
    wanted = "pass a tensor, a NumPy array or a list of numbers"
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeError(f"{name} is not a rectangular array ({error}); {wanted}") from None
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise TypeError(f"{name} is a {type(value).__name__} of dtype {array.dtype}; {wanted}")
    if array.dtype.kind == "u" and array.dtype.itemsize > 1:
        array = array.astype(np.int64)  # torch can do little with wide unsigned integers
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not array.dtype.isnative or not array.flags.aligned:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if not array.flags.writeable:
        # torch warns about read-only memory. Nothing here writes to it, so view it as writable.
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)


def matrix(name: str, value: Array, layout: str = "[S, D]") -> Tensor:
    """A matrix with at least one row and one column."""
    result = tensor(name, value)
    if result.ndim != 2 or 0 in result.shape:
        raise ValueError(
            f"{name} has shape {list(result.shape)}; it must be {layout}, and not empty"
        )
    return result


def embeddings(name: str, value: Array) -> Tensor:
    """A matrix whose rows are embeddings."""
    result = matrix(name, value)
    if result.shape[1] > MAX_DIM:
        raise ValueError(
            f"{name} has shape {list(result.shape)}, but rows may be at most {MAX_DIM:,} wide; "
            "each row must be one embedding"
        )
    return result


def queries(name: str, value: Array, keys: Tensor) -> Tensor:
    """[..., D] queries that suit these keys."""
    plain = type(value) is Tensor and value.dtype is torch.float32 and not value.requires_grad
    result = value if plain and value.layout is torch.strided else tensor(name, value)
    shape, dim = result.shape, keys.shape[1]
    if not shape or shape[-1] != dim:
        hint = f"; pass {name}.T" if len(shape) == 2 and shape[0] == dim else ""
        raise ValueError(
            f"{name} has shape {list(shape)} but the keys have shape {list(keys.shape)}, so it "
            f"must be [..., {dim}]{hint}"
        )
    if result.device != keys.device:
        raise ValueError(
            f"{name} is on {result.device} but the keys are on {keys.device}; move one with .to()"
        )
    return result


def text_weights(value: Array) -> Tensor:
    """A float32 copy with unit rows."""
    text = matrix("text_weights", value, "[C, D]")
    class_count("text_weights", len(text))
    return unit_rows("text_weights", text)


def text_matches(text: Tensor, name: str, rows: Tensor) -> None:
    dim = rows.shape[1]
    if text.shape[1] != dim:
        hint = "; pass its transpose, text_weights.T" if len(text) == dim else ""
        raise ValueError(
            f"text_weights has shape {list(text.shape)} but {name} has shape {list(rows.shape)}, "
            f"so it must be [C, {dim}]{hint}"
        )


def float_rows(rows: Tensor, rescale: bool) -> Tensor:
    """[..., D] as contiguous float32 rows. `rescale` says that only their directions matter."""
    if rows.ndim != 2:
        rows = rows.reshape(-1, rows.shape[-1])
    if rows.dtype is not torch.float32:
        if rescale and rows.dtype is torch.float64:
            rows = _near_unit(rows)  # float32 has less range
        rows = rows.to(torch.float32, memory_format=torch.contiguous_format)
    return rows.contiguous().resolve_neg()


def _near_unit(rows: Tensor) -> Tensor:
    """Divides each row by a power of two near its largest entry, which rounds nothing."""
    peaks = torch.maximum(rows.amax(dim=1, keepdim=True), -rows.amin(dim=1, keepdim=True))
    return rows / (peaks / (2 * torch.frexp(peaks).mantissa)).nan_to_num(nan=1)


def refuse_bad_rows(name: str, rows: Tensor, zero_ok: bool = False, first: int = 0) -> None:
    """Names the first row that holds NaN or infinity, or is all zero, counting from `first`."""
    rows = rows.reshape(-1, rows.shape[-1])
    if not len(rows):
        return
    peaks = torch.maximum(rows.amax(dim=1), -rows.amin(dim=1))
    bad = ~peaks.isfinite() if zero_ok else ~peaks.isfinite() | (peaks == 0)
    if bad.any():
        row = int(bad.nonzero()[0])
        peak = float(peaks[row])
        fault = "is all zero" if peak == 0 else f"holds {'NaN' if math.isnan(peak) else 'infinity'}"
        raise ValueError(
            f"{name} row {first + row} {fault}; every row must be finite in float32"
            + ("" if zero_ok else " and have a direction")
        )


def rows_and_scales(name: str, rows: Tensor, as_given: bool = False) -> tuple[Tensor, Tensor]:
    """Float32 rows, and the factors that bring them to unit length or, if `as_given`, ones."""
    rows = float_rows(rows, rescale=not as_given)
    if as_given:
        longest_row(name, rows)
        return rows, rows.new_ones(len(rows))
    lengths = torch.linalg.vector_norm(rows, dim=1)
    shortest, longest = map(float, torch.aminmax(lengths))
    if not (shortest > 1e-12 and longest < 1e12):
        refuse_bad_rows(name, rows)
        rows = _near_unit(rows)
        lengths = torch.linalg.vector_norm(rows, dim=1)
    return rows, lengths.reciprocal_()


def normalize_(rows: Tensor) -> Tensor:
    """Scales sound float32 rows to unit length in place. Lengths are taken in float64, because
    float32's can be off by 1e-6, which tau would magnify past the accuracy contract."""
    wide = torch.float32 if rows.is_mps else torch.float64
    for block in rows.split(max(1, 2 ** (17 if rows.is_cpu else 22) // rows.shape[1])):
        exact = block.to(wide)
        block.copy_(exact.div_(torch.linalg.vector_norm(exact, dim=1, keepdim=True)))
    return rows


def unit_rows(name: str, rows: Tensor) -> Tensor:
    """A float32 copy with rows of unit length."""
    return normalize_(rows_and_scales(name, rows)[0].clone())


def exact_lengths(name: str, rows: Tensor) -> Tensor:
    """Float64 lengths, on the CPU, of sound rows of any dtype, read a block at a time."""
    wide = torch.float32 if rows.is_mps else torch.float64
    size = max(1, 2 ** (17 if rows.is_cpu else 22) // rows.shape[1])
    lengths = rows.new_empty(len(rows), dtype=wide)
    for first in progress.steps(range(0, len(rows), size), "Checking"):
        torch.linalg.vector_norm(
            rows[first : first + size].to(wide), dim=1, out=lengths[first : first + size]
        )
    if (bad := ~((lengths > 1e-30) & (lengths < 1e30))).any():
        row = int(bad.nonzero()[0])
        refuse_bad_rows(name, rows[row], first=row)
        raise ValueError(
            f"{name} row {row} is {lengths[row]:g} long; scale it to about unit length"
        )
    return lengths.cpu().double()


def longest_row(name: str, rows: Tensor, scales: Tensor | None = None) -> float:
    """The length of the longest of some keys that are to be used as given, times their scales."""
    lengths = exact_lengths(name, rows)
    longest = float((lengths if scales is None else lengths * scales.cpu()).max())
    if longest >= 1e12:
        raise ValueError(f"{name} has rows longer than 1e12; scale them to about unit length")
    # Unit rows come out a rounding above or below 1.
    return 1.0 if abs(longest - 1) < 1e-5 else longest


def source_scales(scales: Tensor | None, keys: Tensor) -> Tensor | None:
    if scales is not None and (scales.shape != keys.shape[:1] or not scales.log().isfinite().all()):
        raise ValueError(f"source_scales must be {len(keys)} positive numbers; fit again")
    return None if scales is None else scales.float()


def common_scale(name: str, rows: Tensor) -> float:
    """A power of two that brings these rows' squares well inside float32's range."""
    lowest, highest = map(float, torch.aminmax(rows))
    if not math.isfinite(highest - lowest):
        refuse_bad_rows(name, rows, zero_ok=True)
    exponent = math.frexp(max(highest, -lowest))[1]
    return 2.0 ** -max(-120, min(exponent, 120))


def refuse_overflow(result: Tensor, beta: float) -> None:
    """For a result of finite input, which only long rows can push past float32."""
    if not result.isfinite().all():
        raise ValueError(
            "the result overflows float32, because the keys or queries are too long for "
            f"beta={beta:g}; scale them to unit length"
        )


def class_count(name: str, count: int) -> int:
    if count > MAX_CLASSES:
        raise ValueError(
            f"{name} implies {count:,} classes, but the limit is {MAX_CLASSES:,}; "
            "number the classes from 0"
        )
    return count


def labels_or_values(
    name: str, value: Array, rows: Tensor, classes: int | None, float_column_is_matrix: bool = False
) -> tuple[Tensor, int]:
    """int64 labels [S] or, from a matrix that is not one-hot, float32 values [S, C]; and C."""
    given = tensor(name, value)
    if given.ndim == 2 and given.shape[1] == 1:
        one_class = classes == 1 and bool(given.any())
        if not (
            one_class or (classes is None and float_column_is_matrix and given.is_floating_point())
        ):
            given = given[:, 0]
    if given.ndim not in (1, 2) or len(given) != len(rows) or given.shape[1:] == (0,):
        raise ValueError(
            f"{name} has shape {list(given.shape)} but there are {len(rows)} rows; it must be "
            f"[{len(rows)}] labels or a [{len(rows)}, C] matrix"
        )
    if given.ndim == 1:
        labels, largest = _labels(name, given, classes)
        return labels.to(rows.device).contiguous(), classes or largest + 1
    columns = class_count(name, given.shape[1])
    if classes not in (None, columns):
        raise ValueError(
            f"{name} has shape {list(given.shape)} but there are {classes} classes; it needs one "
            "column for each"
        )
    if torch.count_nonzero(given) == len(given):
        peaks, labels = given.max(dim=1)
        if (peaks == 1).all():
            return labels.to(rows.device), columns
    return dense_values(name, given, rows), columns


def dense_values(name: str, value: Tensor, rows: Tensor) -> Tensor:
    """Finite float32 values, [S, C], on the rows' device."""
    if value.ndim != 2 or len(value) != len(rows) or not value.shape[1]:
        raise ValueError(f"{name} has shape {list(value.shape)}; it must be [{len(rows)}, C]")
    values = float_rows(value.to(rows.device), rescale=False)
    refuse_bad_rows(name, values, zero_ok=True)
    return values


def class_sizes(sizes: Tensor | None, keys: Tensor, classes: int | None = None) -> Tensor:
    if (
        sizes is None
        or sizes.ndim != 1
        or classes not in (None, len(sizes))
        or sizes.dtype != torch.int64
        or (sizes < 0).any()
        or sizes.sum() != len(keys)
    ):
        raise ValueError(
            f"class_sizes must be int64 counts that add up to the {len(keys)} keys; fit again"
        )
    return sizes.to(keys.device)


def discriminant(weights: Tensor | None, keys: Tensor, classes: int) -> Tensor:
    shape = [classes, keys.shape[1] + 1]
    if weights is None or list(weights.shape) != shape or not weights.isfinite().all():
        raise ValueError(f"discriminant_weights must be finite and of shape {shape}; fit again")
    return weights.to(keys.device, torch.float32)


def validation(pair: tuple[Array, Array], support: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Sound float32 rows and their labels, on the support set's device."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"validation is a {type(pair).__name__}; pass (features, labels)")
    rows = queries(
        "validation[0]", embeddings("validation[0]", pair[0]).to(support.device), support
    )
    rows, _ = rows_and_scales("validation[0]", rows)
    return rows, labels("validation[1]", pair[1], rows, classes)[0]


def authors_layout(
    cache_keys: Array, cache_values: Array, text_weights: Array | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Keys [D, S], values and text [D, C], turned so that each row is a key or a class."""
    keys, values = matrix("cache_keys", cache_keys, "[D, S]"), tensor("cache_values", cache_values)
    dim, count = keys.shape
    if values.shape[:1] != (count,):
        hint = "; pass its transpose, cache_keys.T" if values.shape[:1] == (dim,) else ""
        raise ValueError(
            f"cache_keys has shape {list(keys.shape)} but cache_values has shape "
            f"{list(values.shape)}; they must be [D, S] and [S, C]{hint}"
        )
    if text_weights is None:
        return keys.T, values, None
    text = matrix("text_weights", text_weights, "[D, C]")
    if len(text) != dim:
        hint = "; pass its transpose, text_weights.T" if text.shape[1] == dim else ""
        raise ValueError(
            f"text_weights has shape {list(text.shape)} but cache_keys has shape "
            f"{list(keys.shape)}, so here it must be [{dim}, C]{hint}"
        )
    return keys.T, values, text.T


def labels(name: str, value: Array, rows: Tensor, classes: int | None) -> tuple[Tensor, int]:
    """int64 labels, one for each of the [..., D] rows, flattened; and the number of classes."""
    given, shape = tensor(name, value), rows.shape[:-1]
    if given.shape[: len(shape)] == shape and given.ndim <= len(shape) + 1:
        given = given.reshape(shape.numel(), *given.shape[len(shape) :])
    stand_in = rows.new_empty(shape.numel(), 0)
    result, classes = labels_or_values(name, given, stand_in, classes)
    if result.ndim == 2:
        raise ValueError(f"{name} is a matrix that is not one-hot; pass one class id a row")
    return result, classes


def _labels(name: str, given: Tensor, classes: int | None) -> tuple[Tensor, int]:
    """Returns the labels and the largest of them."""
    if not len(given):
        return given.long(), 0

    def refuse(bad: Tensor, rule: str) -> ValueError:
        row = int(bad.nonzero()[0])
        return ValueError(f"{name}[{row}] is {given[row].item()}; {rule}")

    if given.is_floating_point() and (bad := ~given.isfinite() | (given != given.round())).any():
        raise refuse(bad, "labels must be whole numbers")
    wide = (
        given.clamp(-1, min(2**24, torch.finfo(given.dtype).max))
        if given.is_floating_point()
        else given
    )
    result = wide.long()
    lowest, largest = map(int, torch.aminmax(result))
    if lowest < 0:
        raise refuse(result < 0, "labels must not be negative")
    if classes is not None and largest >= classes:
        rule = f"there are {classes} classes (the rows of text_weights, or num_classes)"
        raise refuse(result >= classes, f"{rule}, so labels run from 0 to {classes - 1}")
    if largest >= MAX_CLASSES:
        raise refuse(result >= MAX_CLASSES, f"number the classes from 0, below {MAX_CLASSES:,}")
    return result, largest
