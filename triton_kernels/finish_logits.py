"""logits = logit_scale * z W^T + alpha * balance * 2^(peak - gain) * sum, from partial sums.

A program merges the parts of one BLOCK_Q x BLOCK_C tile and adds its text term, in exact products.
For ranking it also writes what each row's scale needs, and with RELATIVE it leaves the sums
relative to their peak and writes that instead.
"""

import triton
import triton.language as tl

from .common import NO_PEAK, block_range, load_tile, merge, row_products


@triton.jit
def write_logits(
    peak: tl.tensor,
    total: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    block: tl.tensor,
    shifts: tl.tensor,
    balance: tl.tensor,
    text_query: tl.tensor,
    text: tl.tensor,
    text_bias: tl.tensor,
    logits: tl.tensor,
    extents: tl.tensor,
    gain: tl.tensor,
    alpha: tl.tensor,
    logit_scale: tl.tensor,
    RELATIVE: tl.constexpr,
    D: tl.constexpr,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    classes = block_range(block, BLOCK_C)
    if not RELATIVE:
        # In two factors, since either may be out of range where their product with a sum is not.
        half = tl.exp2((peak - gain) / 2)[:, None]
        total = tl.where(total == 0, 0.0, total * half * half)
    total = total * alpha + tl.load(shifts + rows, mask=valid, other=0.0)[:, None] * 0.0
    if balance is not None:
        total *= tl.load(balance + classes, mask=classes < C, other=0.0)[None, :]
    magnitudes = tl.abs(total)
    if text is not None:
        term = logit_scale * row_products(
            text_query, rows, valid, text, classes, classes < C, D, 32
        )
        if text_bias is not None:
            term += tl.load(text_bias + classes, mask=classes < C, other=0.0)[None, :]
        total += term
        magnitudes += tl.abs(term)
    tl.store(
        logits + rows[:, None] * C + classes[None, :],
        total,
        valid[:, None] & (classes < C)[None, :],
    )
    if extents is not None:
        extent = peak if RELATIVE else tl.max(magnitudes, axis=1)
        tl.store(extents + rows * ((C + BLOCK_C - 1) // BLOCK_C) + block, extent, mask=valid)


@triton.jit(do_not_specialize=["queries", "parts", "part_stride", "block_stride"])
def finish_logits(
    sums: tl.tensor,  # [parts, Q, C]
    peaks: tl.tensor,  # [part, class block, Q], by the two strides, either of which may be 0
    parts: tl.tensor,
    part_stride: tl.tensor,
    block_stride: tl.tensor,
    queries: tl.tensor,
    shifts: tl.tensor,  # [Q]: NaN for a bad query
    balance: tl.tensor,  # [C], or None
    text_query: tl.tensor,  # [Q, D]
    text: tl.tensor,  # [C, D], or None
    text_bias: tl.tensor,  # [C], or None
    logits: tl.tensor,  # [Q, C]
    extents: tl.tensor,  # [Q, class blocks], or None
    gain: tl.tensor,
    alpha: tl.tensor,
    logit_scale: tl.tensor,
    RELATIVE: tl.constexpr,
    D: tl.constexpr,
    C: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    rows = block_range(tl.program_id(0), BLOCK_Q)
    valid = rows < queries
    block = tl.program_id(1).to(tl.int64)
    peak = tl.full((BLOCK_Q, 1), NO_PEAK, tl.float32)
    total = tl.zeros((BLOCK_Q, BLOCK_C), tl.float32)
    for index in range(parts):
        part = tl.cast(index, tl.int64)
        own_peak = tl.load(
            peaks + part * part_stride + block * block_stride + rows, valid, other=0.0
        )
        own = load_tile(sums, (part * queries + rows) * C, valid, block_range(block, BLOCK_C), C)
        peak, total = merge(peak, total, own_peak[:, None], own)
    write_logits(
        tl.max(peak, axis=1),
        total,
        rows,
        valid,
        block,
        shifts,
        balance,
        text_query,
        text,
        text_bias,
        logits,
        extents,
        gain,
        alpha,
        logit_scale,
        RELATIVE,
        D,
        C,
        BLOCK_C,
    )
