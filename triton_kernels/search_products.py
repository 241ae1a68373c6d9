"""out = gain * a b^T + bias in exact products, a BLOCK x BLOCK tile a program.

The search takes its affinities and its text term from here.
"""

import triton
import triton.language as tl

from .common import block_range, row_products


@triton.jit(do_not_specialize=["a_count", "b_count"])
def search_products(
    a: tl.tensor,  # [a_count, D]
    b: tl.tensor,  # [b_count, D]
    bias: tl.tensor,  # [b_count], or None
    out: tl.tensor,  # [a_count, b_count]
    a_count: tl.tensor,
    b_count: tl.tensor,
    gain: tl.tensor,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns, rows = block_range(tl.program_id(0), BLOCK), block_range(tl.program_id(1), BLOCK)
    products = gain * row_products(a, rows, rows < a_count, b, columns, columns < b_count, D, 32)
    if bias is not None:
        products += tl.load(bias + columns, mask=columns < b_count, other=0.0)[None, :]
    mask = (rows < a_count)[:, None] & (columns < b_count)[None, :]
    tl.store(out + rows[:, None] * b_count + columns[None, :], products, mask=mask)
