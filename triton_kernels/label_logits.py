"""The cache term for keys sorted by class: sum = 2^(gain * z K^T - peak) L, with L one-hot.

A program takes BLOCK_Q queries and BLOCK_C classes, and walks those classes' keys BLOCK_S at a
time: a product over D, the exponential, then a product with the narrow block of labels. So no two
programs write one logit, and the cost does not grow with C. If the keys are split into parts it
writes partial sums for finish_logits; otherwise it finishes the logits itself.
"""

import triton
import triton.language as tl

from .common import NO_PEAK, WEIGHT_BITS, block_range, key_scores, multiply_add
from .finish_logits import write_logits


@triton.jit(do_not_specialize=["queries", "part_size"])
def label_logits(
    query: tl.tensor,  # [Q, D], float32 or float16 like the keys
    radii: tl.tensor,
    keys: tl.tensor,  # [S, D]
    biases: tl.tensor,
    step: tl.tensor,
    labels: tl.tensor,  # [S]
    offsets: tl.tensor,  # [C + 1]: where each class's keys begin
    part_size: tl.tensor,
    sums: tl.tensor,  # [parts, Q, C], or None
    peaks: tl.tensor,  # [parts, class blocks, Q]
    queries: tl.tensor,
    shifts: tl.tensor,  # from here on, as in finish_logits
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
    BLOCK_Q: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    rows = block_range(tl.program_id(0), BLOCK_Q)
    valid = rows < queries
    block = tl.program_id(1)
    part = tl.program_id(2).to(tl.int64)
    classes = block * BLOCK_C + tl.arange(0, BLOCK_C)
    begin = tl.load(offsets + block * BLOCK_C) + part * part_size
    end = tl.minimum(tl.load(offsets + tl.minimum((block + 1) * BLOCK_C, C)), begin + part_size)

    peak = tl.full((BLOCK_Q,), NO_PEAK, tl.float32)
    total = tl.zeros((BLOCK_Q, BLOCK_C), tl.float32)
    for first_key in range(begin, end, BLOCK_S):
        key_rows = tl.cast(first_key, tl.int64) + tl.arange(0, BLOCK_S)
        key_valid = key_rows < end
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
            key_valid,
            gain,
            D,
            BLOCK_D,
        )
        top = tl.maximum(peak, tl.ceil(tl.max(scores, axis=1)) - 2 * WEIGHT_BITS)
        one_hot = tl.load(labels + key_rows, mask=key_valid, other=-1)[:, None] == classes[None, :]
        own = multiply_add(
            tl.exp2(scores - top[:, None]).to(keys.dtype.element_ty),
            tl.where(one_hot, 1.0, 0.0).to(keys.dtype.element_ty),
            tl.zeros_like(total),
        )
        # Tensor cores truncate, so a long sum kept in them would drift low. A plain addition
        # would be folded back into the product.
        total = tl.fma(total, tl.broadcast_to(tl.exp2(peak - top)[:, None], total.shape), own)
        peak = top

    if sums is None:
        write_logits(
            peak,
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
    else:
        mask = valid[:, None] & (classes < C)[None, :]
        tl.store(sums + (part * queries + rows)[:, None] * C + classes[None, :], total, mask=mask)
        tl.store(peaks + (part * tl.num_programs(1) + block) * queries + rows, peak, mask=valid)
