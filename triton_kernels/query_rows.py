"""Readies one row a program for the products: a query, or the refactored query z.

With partial sums, z = unit(their merge), or the query where that is zero. The row is written in
float32 and, if asked, in float16 about the keys' mean. A bad query becomes a row of NaN, and its
shift is always NaN, which later kernels use to spoil the whole row.
"""

import triton
import triton.language as tl

from .common import HALF_LENGTH, NO_PEAK, merge


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    """NaN for a zero row. Dividing by the largest entry first keeps the squares in range."""
    peak = tl.max(tl.abs(x))
    # Division takes a reciprocal, which is out of range for the extremes.
    fix = tl.where(peak > 1e20, 2.0**-64, tl.where(peak < 1e-20, 2.0**64, 1.0))
    x = x * fix / (peak * fix)
    return x / tl.sqrt_rn(tl.sum(x * x))


@triton.jit(do_not_specialize=["queries", "parts", "peak_stride"])
def query_rows(
    query: tl.tensor,  # [Q, D]
    sums: tl.tensor,  # [parts, Q, D], or None
    peaks: tl.tensor,  # [parts, Q], or [Q] if peak_stride is 0
    out: tl.tensor,  # [Q, D]
    shifts: tl.tensor,  # [Q]
    centre: tl.tensor,  # [D], or None for float32 alone
    halves: tl.tensor,  # [Q, D]
    radii: tl.tensor,  # [Q]
    queries: tl.tensor,
    parts: tl.tensor,
    peak_stride: tl.tensor,
    NORMALIZE: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_D)
    inside = columns < D
    x = tl.load(query + row * D + columns, mask=inside, other=0.0)
    if NORMALIZE:
        x = _unit(x)
    poison = tl.sum(x * 0.0)
    if sums is not None:
        peak = tl.full((1,), NO_PEAK, tl.float32)
        total = tl.zeros((BLOCK_D,), tl.float32)
        for first in range(0, parts, BLOCK_PARTS):
            part = (first + tl.arange(0, BLOCK_PARTS)).to(tl.int64)
            own_peaks = tl.load(peaks + part * peak_stride + row, mask=part < parts, other=NO_PEAK)
            own = tl.load(
                sums + (part[:, None] * queries + row) * D + columns[None, :],
                mask=(part < parts)[:, None] & inside[None, :],
                other=0.0,
            )
            top = tl.max(own_peaks)
            own_total = tl.sum(own * tl.exp2(own_peaks - top)[:, None], axis=0)
            peak, total = merge(peak, total, top, own_total)
        x = tl.where(tl.sum(tl.abs(total)) == 0, x, total)
        x = tl.where(tl.sum(tl.abs(x)) == 0, x, _unit(x))
    x += poison
    tl.store(out + row * D + columns, x, mask=inside)
    if centre is None:
        tl.store(shifts + row, poison)
    else:
        mean = tl.load(centre + columns, mask=inside, other=0.0)
        centred = x - mean
        radius = tl.maximum(tl.sqrt(tl.sum(centred * centred)), 1e-18)
        tl.store(halves + row * D + columns, centred * (HALF_LENGTH / radius), mask=inside)
        tl.store(radii + row, radius)
        tl.store(shifts + row, tl.sum(x * mean))
