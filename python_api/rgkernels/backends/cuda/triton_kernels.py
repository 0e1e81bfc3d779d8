"""The Triton kernels of the polar step. They multiply float16 and add in float32.

Every matrix is padded with zeros to whole tiles, so nothing is masked, and every size is a multiple
of 16, so Triton never compiles again for a new shape. Offsets have 64 bits, except within
a tile.

A symmetric matrix is kept as a float32 diagonal and a float16 rest. The diagonal holds the large
entries, which nearly cancel in the iteration, so this removes most of the rounding error. Only half
of its tiles are computed.

An iterate X stands for min(1, growth level) X, where `level` is below 1 only for a matrix whose
norm is below `eps`: float16 alone would flush that to zero.
"""

# Triton reads a kernel's annotations as part of its signature.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _tile(matrix, top, left, stride, TILE: tl.constexpr):
    """Pointers to a square tile."""
    lanes = tl.arange(0, TILE)
    return (
        matrix
        + (tl.cast(top, tl.int64) * stride + left)
        + (lanes[:, None] * stride + lanes[None, :])
    )


@triton.jit
def _add_product(
    total, a, top, a_stride, b, left, b_stride, length,
    A_COLUMNS: tl.constexpr, B_COLUMNS: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Add the products of rows (or columns) of `a` from `top` with those of `b` from `left`."""
    a_across, a_along = (1, a_stride) if A_COLUMNS else (a_stride, 1)
    b_across, b_along = (1, b_stride) if B_COLUMNS else (b_stride, 1)
    lines, along = tl.arange(0, TILE), tl.arange(0, DEPTH)
    a += top.to(tl.int64) * a_across
    b += left.to(tl.int64) * b_across
    in_a = lines[:, None] * a_across + along[None, :] * a_along
    in_b = along[:, None] * b_along + lines[None, :] * b_across
    for _ in range(0, length, DEPTH):
        total = tl.dot(tl.load(a + in_a), tl.load(b + in_b), total)
        a += DEPTH * a_along
        b += DEPTH * b_along
    return total


@triton.jit
def _symmetric_place(side, TILE: tl.constexpr):
    """This program's matrix and tile. Wrapped diagonals hold one of each two mirrored tiles."""
    across = side // TILE
    tiles = across * (across + 1) // 2
    tile = tl.program_id(0) % tiles
    top = tile % across
    left = (top + tile // across) % across
    return (tl.program_id(0) // tiles).to(tl.int64), top * TILE, left * TILE


@triton.jit
def _split(square, TILE: tl.constexpr):
    """A square tile as its float16 rest and its float32 diagonal."""
    lanes = tl.arange(0, TILE)
    on_diagonal = lanes[:, None] == lanes[None, :]
    rest = tl.where(on_diagonal, 0.0, square).to(tl.float16)
    return rest, tl.sum(tl.where(on_diagonal, square, 0.0), 1)


@triton.jit
def _store_symmetric(rest, diagonal, total, shift, top, left, side, TILE: tl.constexpr):
    """Store a tile and its mirror image, with `shift` added to the diagonal."""
    lanes = tl.arange(0, TILE)
    if top == left:
        half, middle = _split(total, TILE)
        tl.store(diagonal + top + lanes, middle + shift)
        half = tl.where(lanes[:, None] > lanes[None, :], half, tl.trans(half))
    else:
        half = total.to(tl.float16)
        tl.store(_tile(rest, left, top, side, TILE), tl.trans(half))
    tl.store(_tile(rest, top, left, side, TILE), half)


@triton.jit(do_not_specialize=["first"], do_not_specialize_on_alignment=["levels"])
def gram(
    x, levels, r, r_diagonal, first, rows, cols, growth, alpha,
    TALL: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """R[first + i] = alpha X[i] X[i]^T, or alpha X[i]^T X[i] if X is tall."""
    side = cols if TALL else rows
    number, top, left = _symmetric_place(side, TILE)
    x += number * rows * cols
    length = rows if TALL else cols
    total = tl.zeros((TILE, TILE), tl.float32)
    total = _add_product(total, x, top, cols, x, left, cols, length, TALL, TALL, TILE, DEPTH)
    level = tl.minimum(tl.load(levels + number) * growth, 1.0)
    start = (first + number) * side
    total *= alpha * level * level
    _store_symmetric(r + start * side, r_diagonal + start, total, 0.0, top, left, side, TILE)


@triton.jit
def symmetric_product(
    a, a_diagonal, b, b_diagonal, c, c_diagonal, side, alpha, beta, delta,
    TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """C = alpha A (B + beta I) + delta I, for symmetric A and B that commute."""
    number, top, left = _symmetric_place(side, TILE)
    start = number * side
    a += start * side
    b += start * side
    lanes = tl.arange(0, TILE)
    of_a = tl.load(a_diagonal + start + top + lanes)
    of_b = tl.load(b_diagonal + start + left + lanes) + beta
    # The diagonals' terms come first: after the loop there would be no registers left for them.
    total = tl.load(_tile(a, top, left, side, TILE)).to(tl.float32) * of_b[None, :]
    total += tl.load(_tile(b, top, left, side, TILE)).to(tl.float32) * of_a[:, None]
    total = alpha * _add_product(
        total, a, top, side, b, left, side, side, False, False, TILE, DEPTH
    )
    shift = alpha * of_a * of_b + delta
    _store_symmetric(c + start * side, c_diagonal + start, total, shift, top, left, side, TILE)


@triton.jit(do_not_specialize=["first"], do_not_specialize_on_alignment=["levels"])
def multiply(
    x, levels, q, q_diagonal, y, first, rows, cols, growth, shrink, alpha,
    TALL: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Y[i] = alpha Q[first + i] X[i], or alpha X[i] Q[first + i] if X is tall.

    Y's growth is `growth / shrink`.
    """
    side = cols if TALL else rows
    across = side // TILE
    tiles = (rows // TILE) * (cols // TILE)
    number = (tl.program_id(0) // tiles).to(tl.int64)
    tile = tl.program_id(0) % tiles
    short, long = tile % across * TILE, tile // across * TILE  # neighbours read the same part of X
    x += number * rows * cols
    start = (first + number) * side
    q += start * side
    of_q = tl.load(q_diagonal + start + short + tl.arange(0, TILE))
    top, left = (long, short) if TALL else (short, long)
    total = tl.load(_tile(x, top, left, cols, TILE)).to(tl.float32)
    if TALL:
        total *= of_q[None, :]
        total = _add_product(total, x, top, cols, q, left, side, side, False, False, TILE, DEPTH)
    else:
        total *= of_q[:, None]
        total = _add_product(total, q, top, side, x, left, cols, side, False, True, TILE, DEPTH)
    total *= alpha * tl.maximum(tl.minimum(tl.load(levels + number) * growth, 1.0), shrink)
    tl.store(_tile(y + number * rows * cols, top, left, cols, TILE), total.to(tl.float16))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["levels"])
def all_steps(
    x, levels, count, coefficients, growth, unit, STEPS: tl.constexpr, TILE: tl.constexpr
):
    """The first `count` of STEPS plain steps, in place, on matrices of one tile. 1 is `unit`.

    A step's three coefficients give its factor as Z = c R (R + b I) + a I.
    """
    entries = _tile(x + tl.program_id(0).to(tl.int64) * TILE * TILE, 0, 0, TILE, TILE)
    iterate = tl.load(entries)
    level = tl.minimum(tl.load(levels + tl.program_id(0)) * growth, 1.0)
    for step in tl.range(count, disable_licm=True):  # hoisted values would take the last registers
        r, of_r = _split(tl.dot(iterate, tl.trans(iterate)) * (level * level / unit), TILE)
        a, b, c = 0.0, 0.0, 0.0
        for row in tl.static_range(STEPS):
            a = tl.where(step == row, coefficients[3 * row], a)
            b = tl.where(step == row, coefficients[3 * row + 1], b)
            c = tl.where(step == row, coefficients[3 * row + 2], c)
        weights = of_r + b / 2
        square = tl.dot(r, r, r.to(tl.float32) * (weights[:, None] + weights[None, :]))
        z, of_z = _split(square * c, TILE)
        of_z += c * of_r * (of_r + b) + a
        gain = tl.maximum(tl.abs(a) / unit, 1.0)
        total = tl.dot(z, iterate, of_z[:, None] * iterate.to(tl.float32))
        iterate = (total * (tl.maximum(level, 1.0 / gain) * (1.0 / unit))).to(tl.float16)
        level = tl.minimum(level * gain, 1.0)
    tl.store(entries, iterate)
