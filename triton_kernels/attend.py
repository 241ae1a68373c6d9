"""Attention in one pass, with exact products: sum = 2^(gain * q K^T - peak) V.

V is the keys for CQR, or dense values for the cache term. A program takes BLOCK_Q queries, one
part of the keys and BLOCK_V columns of V, so wide rows pay for their scores more than once. That
suits problems small enough to be bound by launches. Each part writes its own peak and sum.
"""

import triton
import triton.language as tl

from .common import NO_PEAK, block_range, load_tile, multiply_add


@triton.jit
def _unit_factors(
    query: tl.tensor, rows: tl.tensor, valid: tl.tensor, D: tl.constexpr, BLOCK_D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Two factors whose product brings each row to unit length. The first is a power of two."""
    low = tl.zeros((rows.shape[0], BLOCK_D), tl.float32)
    usual = tl.zeros_like(low)
    high = tl.zeros_like(low)
    for first in range(0, D, BLOCK_D):
        x = load_tile(query, rows * D, valid, first + tl.arange(0, BLOCK_D), D)
        low += (x * 2.0**-80) * (x * 2.0**-80)
        usual += x * x
        high += (x * 2.0**90) * (x * 2.0**90)
    squares = tl.sum(usual, axis=1)
    scale = tl.where(squares > 1e24, 2.0**-80, tl.where(squares < 1e-24, 2.0**90, 1.0))
    squares = tl.where(scale < 1, tl.sum(low, 1), tl.where(scale > 1, tl.sum(high, 1), squares))
    return scale, 1 / tl.sqrt_rn(squares)


@triton.jit(do_not_specialize=["queries", "key_count", "part_size"])
def attend(
    query: tl.tensor,  # [Q, D]
    keys: tl.tensor,  # [S, D]
    values: tl.tensor,  # [S, WIDTH]
    sums: tl.tensor,  # [parts, Q, WIDTH]
    peaks: tl.tensor,  # [parts, Q]
    queries: tl.tensor,
    key_count: tl.tensor,
    part_size: tl.tensor,
    gain: tl.tensor,
    NORMALIZE: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    rows = block_range(tl.program_id(0), BLOCK_Q)
    valid = rows < queries
    columns = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    part = tl.program_id(2).to(tl.int64)
    factor = tl.zeros((BLOCK_Q,), tl.float32) + gain
    if NORMALIZE:
        scale, inverse = _unit_factors(query, rows, valid, D, BLOCK_D)
        factor *= inverse

    peak = tl.full((BLOCK_Q,), NO_PEAK, tl.float32)
    total = tl.zeros((BLOCK_Q, BLOCK_V), tl.float32)
    end = tl.minimum((part + 1) * part_size, key_count)
    for first_key in range(part * part_size, end, BLOCK_S):
        key_rows = tl.cast(first_key, tl.int64) + tl.arange(0, BLOCK_S)
        key_valid = key_rows < end
        scores = tl.zeros((BLOCK_Q, BLOCK_S), tl.float32)
        for first in range(0, D, BLOCK_D):
            dims = first + tl.arange(0, BLOCK_D)
            q = load_tile(query, rows * D, valid, dims, D)
            if NORMALIZE:
                q *= scale[:, None]
            k = load_tile(keys, key_rows * D, key_valid, dims, D)
            scores = multiply_add(q, tl.trans(k), scores)
        scores = tl.where(key_valid[None, :], scores * factor[:, None], float("-inf"))
        top = tl.maximum(peak, tl.max(scores, axis=1))
        v = load_tile(values, key_rows * WIDTH, key_valid, columns, WIDTH)
        total = multiply_add(
            tl.exp2(scores - top[:, None]), v, total * tl.exp2(peak - top)[:, None]
        )
        peak = top

    places = part * queries + rows
    mask = valid[:, None] & (columns < WIDTH)[None, :]
    tl.store(sums + places[:, None] * WIDTH + columns[None, :], total, mask=mask)
    if tl.program_id(1) == 0:
        tl.store(peaks + places, peak, mask=valid)
