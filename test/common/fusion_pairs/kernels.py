"""The kernels of the pairs. None has a race, so each gives the same bits on every run."""

import time

import triton
import triton.language as tl


def last_config_wins(call, quantiles):
    """Real timings would be slow, and would make a pair's bits depend on the load of the machine."""
    return [-time.monotonic()] * 3


@triton.jit
def flat_block(n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return i, i < n


@triton.jit
def plain_product(x, y, out, n, BLOCK: tl.constexpr):
    """Ends in a product and begins with one, so an add on either side could become an FMA."""
    i, inside = flat_block(n, BLOCK)
    tl.store(out + i, tl.load(x + i, inside) * tl.load(y + i, inside), inside)


@triton.jit
def plain_sum(x, y, out, n, BLOCK: tl.constexpr):
    i, inside = flat_block(n, BLOCK)
    tl.store(out + i, tl.load(x + i, inside) + tl.load(y + i, inside), mask=inside)


@triton.jit
def multiply_add(x, y, out, n, BLOCK: tl.constexpr):
    """Leaves the rounding to the store."""
    i, inside = flat_block(n, BLOCK)
    value = tl.load(x + i, inside).to(tl.float32)
    tl.store(out + i, value * tl.load(y + i, inside) + value, inside)


@triton.jit
def asks_for_dtypes(x, out, n, BLOCK: tl.constexpr):
    i, inside = flat_block(n, BLOCK)
    value = tl.load(x + i, inside).to(tl.float32) * x.dtype.element_ty.primitive_bitwidth
    if out.dtype.element_ty == tl.float32:
        value += 1.0
    tl.store(out + i, (value * 0.037).to(out.dtype.element_ty), inside)


@triton.jit
def compares_types(x, out, n, BLOCK: tl.constexpr):
    i, inside = flat_block(n, BLOCK)
    value = tl.load(x + i, inside)
    if out.type == x.type:
        value = -value
    tl.store(out + i, value, inside)


@triton.jit
def copy_scaled(source, target, i, inside, factor):
    tl.store(target + i, tl.load(source + i, inside).to(tl.float32) * factor, inside)


@triton.jit
def shared_helper(x, y, out, second, n, BLOCK: tl.constexpr):
    """One helper serves all four tensors."""
    i, inside = flat_block(n, BLOCK)
    copy_scaled(x, out, i, inside, 0.7)
    copy_scaled(y, second, i, inside, 1.3)


@triton.jit
def branching(x, y, out, n, BLOCK: tl.constexpr):
    i, inside = flat_block(n, BLOCK)
    if tl.program_id(0) % 2 == 0:
        tl.store(out + i, tl.load(x + i, inside) * 0.3, inside)
    else:
        tl.store(out + i, tl.load(y + i, inside) - tl.load(x + i, inside), inside)


@triton.jit
def stores_twice(x, out, n, BLOCK: tl.constexpr):
    i, inside = flat_block(n, BLOCK)
    value = tl.load(x + i, inside)
    tl.store(out + i, value * 1.1, inside)
    tl.debug_barrier()
    tl.store(out + i, value * 0.9, inside & (value > 0))


@triton.jit
def mirrored(x, out, n, BLOCK: tl.constexpr):
    i, inside = flat_block(n, BLOCK)
    before = tl.load(x + i - 1, inside & (i > 0), other=2.5)
    tl.store(out + n - 1 - i, tl.load(x + i, inside) - before, inside)


@triton.jit
def to_integers(x, out, n, BLOCK: tl.constexpr):
    i, inside = flat_block(n, BLOCK)
    value = tl.load(x + i, inside).to(tl.float32)
    tl.store(out + i, tl.where(tl.abs(value) < 100, value * 90, 0.0).to(tl.int32), inside)


@triton.jit
def to_fp8(x, out, n, BLOCK: tl.constexpr):
    i, inside = flat_block(n, BLOCK)
    tl.store(out + i, tl.load(x + i, inside).to(tl.float32) * 7, inside)


@triton.jit
def skips_columns(x, out, N, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    i, kept = tl.program_id(0) * N + column, column < N - 3
    tl.store(out + i, tl.load(x + i, kept) * 1.7, kept)


@triton.jit
def returns_early(x, out, N, BLOCK: tl.constexpr):
    if tl.program_id(0) == 1:
        return
    column = tl.arange(0, BLOCK)
    i = tl.program_id(0) * N + column
    tl.store(out + i, tl.load(x + i, column < N) * 0.6, column < N)


@triton.jit
def atomic_adds(x, out, n, BLOCK: tl.constexpr):
    i, inside = flat_block(n, BLOCK)
    tl.atomic_add(out + i, tl.load(x + i, inside).to(tl.float32), inside)


@triton.jit
def reads_its_output(x, out, n, BLOCK: tl.constexpr):
    i, inside = flat_block(n, BLOCK)
    tl.store(out + i, tl.load(out + i, inside) * 0.5 + tl.load(x + i, inside), inside)


@triton.jit
def casts_its_pointers(x, out, n, BLOCK: tl.constexpr):
    i, inside = flat_block(n, BLOCK)
    BITS: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.float32 else tl.int16
    value = tl.load(x.to(tl.pointer_type(BITS)) + i, inside)
    tl.store(out.to(tl.pointer_type(BITS)) + i, value, inside)


@triton.autotune(
    [triton.Config({"BLOCK": 256}, num_warps=2), triton.Config({"BLOCK": 64}, num_warps=1)],
    key=["n"],
    do_bench=last_config_wins,
)
@triton.jit
def tuned_product(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.max_contiguous(tl.multiple_of(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), BLOCK), BLOCK)
    tl.store(out + i, tl.load(x + i, i < n).to(tl.float32) * tl.load(y + i, i < n), i < n)


@triton.jit
def row_norm(x, weight, out, N, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    x += tl.program_id(0) * N
    out += tl.program_id(0) * N
    row = tl.load(x + column, column < N, 0.0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / N + 1e-6)
    tl.store(out + column, (row * tl.load(weight + column, column < N)).to(out.dtype.element_ty), column < N)


@triton.jit
def row_softmax(x, out, peaks, N, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    i = tl.program_id(0).to(tl.int64) * N + column
    row = tl.load(x + i, column < N, -float("inf")).to(tl.float32)
    odds = tl.exp(row - tl.max(row))
    tl.store(out + i, odds / tl.sum(odds), column < N)
    tl.store(peaks + tl.program_id(0), tl.max(row))


@triton.jit
def row_total(x, out, N, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * N + column, column < N, 0.0)
    tl.store(out + tl.program_id(0), tl.sum(row.to(tl.float32)))


@triton.jit
def row_scan(x, out, N, BLOCK: tl.constexpr):
    """From the right, so that the padding is in every sum."""
    column = tl.arange(0, BLOCK)
    i = tl.program_id(0) * N + column
    tl.store(out + i, tl.cumsum(tl.load(x + i, column < N, 0.0).to(tl.float32), 0, reverse=True), column < N)


@triton.jit
def moving_pointers(x, out, N, BLOCK: tl.constexpr):
    STEP: tl.constexpr = BLOCK // 32
    lane = tl.arange(0, STEP)
    x += tl.program_id(0) * N + lane
    out += tl.program_id(0) * N
    total = tl.zeros([STEP], tl.float32)
    for done in range(0, N, STEP):
        total += tl.load(x, lane < N - done, 0.0)
        tl.store(out + lane, total, lane < N - done)
        x += STEP
        out += STEP


@triton.jit
def tile_indices(M, N, BM: tl.constexpr, BN: tl.constexpr):
    row = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    column = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    return row, column, (row < M) & (column < N)


@triton.jit
def tile_centered(x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    row, column, inside = tile_indices(M, N, BM, BN)
    tile = tl.load(x + row * N + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * N + column, tile - tl.sum(tile, 0)[None, :] / BM, inside)


@triton.jit
def tile_transposed(x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    row, column, inside = tile_indices(M, N, BM, BN)
    tile = tl.load(x + row * N + column, inside) * 1.3
    tl.store(tl.trans(out + column * M + row), tl.trans(tile), tl.trans(inside))


@triton.jit
def block_pointers(x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    row, column = tl.program_id(0) * BM, tl.program_id(1) * BN
    source = tl.make_block_ptr(x, (M, N), (N, 1), (row, column), (BM, BN), (1, 0))
    target = tl.make_block_ptr(out, (M, N), (N, 1), (row, 0), (BM, BN), (1, 0))
    tile = tl.load(source, boundary_check=(0, 1), padding_option="zero").to(tl.float32)
    tile += tl.sum(tile, 1)[:, None]
    tl.store(tl.advance(target, (0, column)), tile.to(out.dtype.element_ty), boundary_check=(0, 1))


@triton.jit
def device_descriptors(x, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [M, N], [N, 1], [BM, BN])
    target = tl.make_tensor_descriptor(out, [M, N], [N, 1], [BM, BN])
    corner = [tl.program_id(0) * BM, tl.program_id(1) * BN]
    tile = source.load(corner).to(tl.float32)
    target.store(corner, (tile + tl.sum(tile, 1)[:, None]).to(target.dtype))


@triton.jit
def host_descriptors(x, out):
    corner = [tl.program_id(0) * x.block_shape[0], tl.program_id(1) * x.block_shape[1]]
    tile = x.load(corner).to(tl.float32)
    out.store(corner, (tile * 0.3 + tl.sum(tile, 0)[None, :]).to(out.dtype))


@triton.jit
def nan_padded(x, out):
    corner = [tl.program_id(0) * x.block_shape[0], tl.program_id(1) * x.block_shape[1]]
    tile = x.load(corner).to(tl.float32)
    out.store(corner, (tile * tl.sum((tile == tile).to(tl.int32), 1)[:, None]).to(out.dtype))


def set_block_shapes(arguments):
    for name in ("x", "out"):
        arguments[name].block_shape = [arguments["BM"], 16]


@triton.autotune(
    [triton.Config({"BM": rows}, num_warps=1, pre_hook=set_block_shapes) for rows in (8, 4)],
    key=[],
    do_bench=last_config_wins,
)
@triton.jit
def tuned_descriptors(x, out, BM: tl.constexpr):
    corner = [tl.program_id(0) * BM, tl.program_id(1) * 16]
    out.store(corner, (x.load(corner) * 1.9).to(out.dtype))


@triton.jit
def pointer_matmul(x, w, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    row, column, inside = tile_indices(M, N, BM, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for done in range(0, N, 16):
        k = done + tl.arange(0, 16)
        left = tl.load(x + row * N + k[None, :], (row < M) & (k[None, :] < N), 0.0)
        right = tl.load(w + k[:, None] * N + column, (k[:, None] < N) & (column < N), 0.0)
        total = tl.dot(left, right, total)
    tl.store(out + row * N + column, total, inside)


@triton.jit
def single_dot(x, w, out, M, N, BM: tl.constexpr, BN: tl.constexpr):
    """It has no accumulator, so Triton would take an epilogue's addend for one."""
    row, column, inside = tile_indices(M, N, BM, BN)
    k = tl.arange(0, 16)
    left = tl.load(x + row * N + k[None, :], row < M, 0.0)
    tl.store(out + row * N + column, tl.dot(left, tl.load(w + k[:, None] * N + column, column < N, 0.0)), inside)


@triton.jit
def descriptor_matmul(x, w, out, N):
    """Stores each tile in halves."""
    BM: tl.constexpr = x.block_shape[0]
    row, column = tl.program_id(0) * BM, tl.program_id(1) * 32
    total = tl.zeros((BM, 32), tl.float32)
    for done in range(0, N, 16):
        total = tl.dot(x.load([row, done]), w.load([done, column]), total)
    left, right = tl.split(tl.permute(tl.reshape(total, (BM, 2, 16)), (0, 2, 1)))
    out.store([row, column], left.to(out.dtype))
    out.store([row, column + 16], right.to(out.dtype))
