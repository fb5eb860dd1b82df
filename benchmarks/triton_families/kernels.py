"""The kernels. Token counts are run-time values, so each config compiles once."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["m"])
def add_rms_norm(x, residual, weight, out, m, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    squares = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        at, inside = rows * width + columns, (rows < m) & (columns < width)
        value = tl.load(x + at, inside, 0).to(tl.float32) + tl.load(residual + at, inside, 0)
        squares += value * value
    scale = tl.rsqrt(tl.sum(squares, 1) / width + 1e-6)[:, None]
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        at, inside = rows * width + columns, (rows < m) & (columns < width)
        value = tl.load(x + at, inside, 0).to(tl.float32) + tl.load(residual + at, inside, 0)
        tl.store(out + at, value * scale * tl.load(weight + columns, columns < width), inside)


@triton.jit(do_not_specialize=["m", "length", "group"])
def causal_attention(
    q, k, v, out, m, length, group, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    """The queries are the last ``m`` of ``length`` tokens."""
    head, first = tl.program_id(1), tl.program_id(0) * BLOCK_M
    rows, depth = first + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, D)[None, :]
    own = (head * m + rows) * D + depth
    query = tl.load(q + own, rows < m, 0)
    peak = tl.full((BLOCK_M,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    result = tl.zeros((BLOCK_M, D), tl.float32)
    for start in range(0, tl.minimum(length - m + first + BLOCK_M, length), BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        at, inside = (head // group * length + keys[:, None]) * D + depth, keys[:, None] < length
        scores = tl.dot(query, tl.trans(tl.load(k + at, inside, 0))) * (1.442695 / D**0.5)
        scores = tl.where(keys[None, :] <= rows + length - m, scores, -1e30)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, fading = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * fading + tl.sum(shares, 1)
        result = tl.dot(shares.to(tl.float16), tl.load(v + at, inside, 0), result * fading[:, None])
        peak = new_peak
    tl.store(out + own, result / total[:, None], rows < m)


@triton.jit(do_not_specialize=["m"])
def persistent_tma_gemm(
    a,
    b,
    out,
    m,
    n,
    k,
    SMS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
):
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, SMS, flatten=True):
        row, column = tl.swizzle2d(tile // tiles_n, tile % tiles_n, tiles_m, tiles_n, GROUP_M)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(k, BLOCK_K)):
            left = a.load([row * BLOCK_M, step * BLOCK_K])
            total = tl.dot(left, b.load([column * BLOCK_N, step * BLOCK_K]).T, total)
        out.store([row * BLOCK_M, column * BLOCK_N], total.to(tl.float16))


@triton.jit
def experts_gemm(
    a,
    b,
    out,
    tiles,
    n,
    k,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
):
    """Each row of ``tiles`` holds an expert, a first token, and the end of that expert's tokens."""
    tile = tiles + 3 * tl.program_id(1)
    rows = tl.load(tile + 1) + tl.arange(0, BLOCK_SIZE_M)[:, None]
    inside = rows < tl.load(tile + 2)
    columns = tl.program_id(0) * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)[None, :]
    depth = tl.arange(0, BLOCK_SIZE_K)
    left = a + rows * k + depth[None, :]
    right = b + (tl.load(tile).to(tl.int64) * n + columns) * k + depth[:, None]
    total = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), tl.float32)
    for start in range(0, k, BLOCK_SIZE_K):
        total = tl.dot(tl.load(left + start, inside, 0), tl.load(right + start), total)
    tl.store(out + rows * n + columns, total, inside)


@triton.jit(do_not_specialize=["m"])
def int8_weight_gemm(
    a,
    b,
    scales,
    out,
    m,
    n,
    k,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
):
    """With a split, the parts are added to ``out``, which must hold zeros."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    depth = tl.program_id(2) * BLOCK_K + tl.arange(0, BLOCK_K)
    left, right = a + rows * k + depth[None, :], b + columns * k + depth[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K * SPLIT_K):
        weights = tl.load(right + start).to(tl.float16)
        total = tl.dot(tl.load(left + start, rows < m, 0), weights, total)
    result = (total * tl.load(scales + columns)).to(tl.float16)
    if SPLIT_K == 1:
        tl.store(out + rows * n + columns, result, rows < m)
    else:
        tl.atomic_add(out + rows * n + columns, result, rows < m, sem="relaxed")
