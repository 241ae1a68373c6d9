"""Pieces that the kernels share.

Products come in two kinds. EXACT ones take float32 rows as they are, in three TF32 passes. The
others take float16 rows about the keys' mean m, in one pass:

    q.k = (q - m).(k - m) + m.(k - m) + q.m = radius * step * (q16 . k16) + bias + shift.

Exponents are in base 2. A partial result over some of the keys is a sum, relative to 2^peak.
"""

import triton
import triton.language as tl

HALF_LENGTH = tl.constexpr(256.0)
"""Rows in float16 are scaled to about this length, to keep their entries out of the subnormals."""
NO_PEAK = tl.constexpr(-1e30)
"""The peak of no keys. It is finite, so that differences of peaks are never NaN."""
WEIGHT_BITS = tl.constexpr(7.0)
"""Weights in float16, and the factors that rescale them, are each raised by this power of two."""


@triton.jit
def block_range(index: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.cast(index, tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def load_tile(
    base: tl.tensor, offsets: tl.tensor, valid: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """base[offsets + columns], and zero outside the valid rows and the first WIDTH columns."""
    mask = valid[:, None] & (columns < WIDTH)[None, :]
    return tl.load(base + offsets[:, None] + columns[None, :], mask=mask, other=0.0)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def row_products(
    a: tl.tensor,
    a_rows: tl.tensor,
    a_valid: tl.tensor,
    b: tl.tensor,
    b_rows: tl.tensor,
    b_valid: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """a[a_rows] . b[b_rows], for row-major matrices D wide."""
    total = tl.zeros((a_rows.shape[0], b_rows.shape[0]), tl.float32)
    for first in range(0, D, BLOCK_D):
        columns = first + tl.arange(0, BLOCK_D)
        left = load_tile(a, a_rows * D, a_valid, columns, D)
        right = load_tile(b, b_rows * D, b_valid, columns, D)
        total = multiply_add(left, tl.trans(right), total)
    return total


@triton.jit
def key_scores(
    query: tl.tensor,
    radii: tl.tensor,
    shifts: tl.tensor,
    rows: tl.tensor,
    row_valid: tl.tensor,
    keys: tl.tensor,
    biases: tl.tensor,
    step: tl.tensor,
    key_rows: tl.tensor,
    key_valid: tl.tensor,
    gain: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """gain * (q . k) for a tile, and -infinity past the last key."""
    scores = row_products(query, rows, row_valid, keys, key_rows, key_valid, D, BLOCK_D)
    if keys.dtype.element_ty == tl.float16:
        factor = tl.load(radii + rows, mask=row_valid, other=0.0) * (gain * step / HALF_LENGTH)
        shift = tl.load(shifts + rows, mask=row_valid, other=0.0) * gain
        bias = tl.load(biases + key_rows, mask=key_valid, other=0.0) * gain
        scores = scores * factor[:, None] + shift[:, None] + bias[None, :]
    else:
        scores *= gain
    return tl.where(key_valid[None, :], scores, float("-inf"))


@triton.jit
def merge(
    peak: tl.tensor, total: tl.tensor, other_peak: tl.tensor, other: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Two partial results as one. Peaks broadcast against their sums."""
    top = tl.maximum(peak, other_peak)
    return top, total * tl.exp2(peak - top) + other * tl.exp2(other_peak - top)
