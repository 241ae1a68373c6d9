"""The first of attention's two passes: weights = 2^(gain * q K^T - the tile's peak).

It covers one slab of the keys: every `stride`-th row from `first_key`, so that each slab has some
of every class. A program writes one BLOCK_Q x BLOCK_S tile, and each of its rows' peak and mass.
Peaks are whole numbers, so that rescaling a tile later rounds nothing.
"""

import triton
import triton.language as tl

from .common import WEIGHT_BITS, block_range, key_scores


@triton.jit(do_not_specialize=["queries", "key_count", "first_key", "stride", "tiles"])
def tile_weights(
    query: tl.tensor,  # [Q, D], float32 or float16 like the keys
    radii: tl.tensor,
    shifts: tl.tensor,
    keys: tl.tensor,  # [S, D]
    biases: tl.tensor,
    step: tl.tensor,
    weights: tl.tensor,  # [Q, tiles * BLOCK_S], in the keys' dtype
    tile_peaks: tl.tensor,  # [Q, tiles]
    tile_masses: tl.tensor,  # [Q, tiles]
    queries: tl.tensor,
    key_count: tl.tensor,
    first_key: tl.tensor,
    stride: tl.tensor,
    tiles: tl.tensor,
    gain: tl.tensor,
    D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    rows = block_range(tl.program_id(0), BLOCK_Q)
    valid = rows < queries
    tile = tl.program_id(1)
    key_rows = first_key + block_range(tile, BLOCK_S) * stride
    scores = key_scores(
        query,
        radii,
        shifts,
        rows,
        valid,
        keys,
        biases,
        step,
        key_rows,
        key_rows < key_count,
        gain,
        D,
        BLOCK_D,
    )
    peak = tl.ceil(tl.max(scores, axis=1)) - WEIGHT_BITS
    own = tl.exp2(scores - peak[:, None])
    own = own.to(weights.dtype.element_ty)
    places = rows * tiles + tile
    tl.store(
        weights + places[:, None] * BLOCK_S + tl.arange(0, BLOCK_S)[None, :], own, valid[:, None]
    )
    tl.store(tile_peaks + places, peak, mask=valid)
    tl.store(tile_masses + places, tl.sum(own.to(tl.float32), axis=1), mask=valid)
