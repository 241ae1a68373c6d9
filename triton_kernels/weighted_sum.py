"""The second of attention's two passes: sum = decay * sum + (weights * their tile's factor) V.

A program takes BLOCK_Q queries, BLOCK_V columns of V and one part of the slab's tiles, BLOCK_K keys
at a time. Each part keeps its own sum from slab to slab, and all share one peak.
"""

import triton
import triton.language as tl

from .common import WEIGHT_BITS, block_range, load_tile, multiply_add


@triton.jit(
    do_not_specialize=["queries", "key_count", "first_key", "stride", "tiles", "part_tiles"]
)
def weighted_sum(
    weights: tl.tensor,  # [Q, tiles * BLOCK_S]
    tile_factors: tl.tensor,  # [Q, tiles]
    decays: tl.tensor,  # [Q]
    values: tl.tensor,  # [S, WIDTH], in the weights' dtype
    step: tl.tensor,  # of `values`
    sums: tl.tensor,  # [parts, Q, WIDTH]
    queries: tl.tensor,
    key_count: tl.tensor,
    first_key: tl.tensor,
    stride: tl.tensor,
    tiles: tl.tensor,
    part_tiles: tl.tensor,
    FIRST_PART: tl.constexpr,  # the sums before it are not this kernel's
    WIDTH: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    # Neighbouring programs share their weights, the larger operand, while those are in L2.
    COLUMN_BLOCKS: tl.constexpr = (WIDTH + BLOCK_V - 1) // BLOCK_V
    columns = tl.program_id(0) % COLUMN_BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    rows = block_range(tl.program_id(0) // COLUMN_BLOCKS, BLOCK_Q)
    valid = rows < queries
    part = tl.program_id(1)

    total = tl.zeros((BLOCK_Q, BLOCK_V), tl.float32)
    STEPS: tl.constexpr = BLOCK_S // BLOCK_K
    for block in range(
        part * part_tiles * STEPS, tl.minimum((part + 1) * part_tiles, tiles) * STEPS
    ):
        places = block_range(block, BLOCK_K)
        own = tl.load(
            weights + (rows * tiles * BLOCK_S)[:, None] + places[None, :], valid[:, None], other=0.0
        )
        factors = tl.load(tile_factors + rows * tiles + block // STEPS, mask=valid, other=0.0)
        key_rows = first_key + places * stride
        v = load_tile(values, key_rows * WIDTH, key_rows < key_count, columns, WIDTH)
        total = multiply_add(own * factors.to(own.dtype)[:, None], v, total)

    out = (
        sums
        + ((FIRST_PART + part).to(tl.int64) * queries + rows)[:, None] * WIDTH
        + columns[None, :]
    )
    mask = valid[:, None] & (columns < WIDTH)[None, :]
    total *= step * 2.0**-WEIGHT_BITS
    if first_key > 0:
        total += tl.load(out, mask, other=0.0) * tl.load(decays + rows, valid, other=0.0)[:, None]
    tl.store(out, total, mask=mask)
