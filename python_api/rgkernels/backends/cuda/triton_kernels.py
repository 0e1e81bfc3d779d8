"""The Triton kernels of the polar step. They multiply float16 and add in float32.

Every matrix is padded with zeros to whole tiles, so nothing is masked, and every size is a multiple
of 16, so Triton never compiles again for a new shape. Offsets have 64 bits, except within
a tile.

A symmetric matrix is kept as a float32 diagonal and a float16 rest. The diagonal holds the large
entries, which nearly cancel in the iteration, so this removes most of the rounding error. Only half
of its tiles are computed.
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
    if not B_COLUMNS:  # loaded as `a` is, so that equal offsets share their registers
        in_b = lines[:, None] * b_across + along[None, :]
    for _ in range(0, length, DEPTH):
        of_a, of_b = tl.load(a + in_a), tl.load(b + in_b)
        total = tl.dot(of_a, of_b if B_COLUMNS else tl.trans(of_b), total)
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


@triton.jit(do_not_specialize=["first"])
def gram(
    x, r, r_diagonal, first, rows, cols, alpha,
    TALL: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """R[first + i] = alpha X[i] X[i]^T, or alpha X[i]^T X[i] if X is tall."""
    side = cols if TALL else rows
    number, top, left = _symmetric_place(side, TILE)
    x += number * rows * cols
    length = rows if TALL else cols
    total = tl.zeros((TILE, TILE), tl.float32)
    total = _add_product(total, x, top, cols, x, left, cols, length, TALL, TALL, TILE, DEPTH)
    start = (first + number) * side
    _store_symmetric(
        r + start * side, r_diagonal + start, alpha * total, 0.0, top, left, side, TILE
    )


@triton.jit
def gram_parts(
    x, parts, rows, cols, piece, TALL: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr
):
    """Each tile of `gram`, as its sums over pieces of the longer side."""
    number, top, left = _symmetric_place(cols if TALL else rows, TILE)
    done = tl.program_id(1) * piece
    x += number * rows * cols + done.to(tl.int64) * (cols if TALL else 1)
    length = tl.minimum((rows if TALL else cols) - done, piece)
    total = tl.zeros((TILE, TILE), tl.float32)
    total = _add_product(total, x, top, cols, x, left, cols, length, TALL, TALL, TILE, DEPTH)
    part = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tl.store(_tile(parts + part * TILE * TILE, 0, 0, TILE, TILE), total)


@triton.jit(do_not_specialize=["first"])
def store_gram(sums, r, r_diagonal, first, side, alpha, TILE: tl.constexpr):
    """The end of `gram`, from the sums of its parts."""
    number, top, left = _symmetric_place(side, TILE)
    total = tl.load(_tile(sums + tl.program_id(0).to(tl.int64) * TILE * TILE, 0, 0, TILE, TILE))
    start = (first + number) * side
    _store_symmetric(
        r + start * side, r_diagonal + start, alpha * total, 0.0, top, left, side, TILE
    )


@triton.jit
def _rest(matrix, top, left, side, TILE: tl.constexpr):
    return tl.load(_tile(matrix, top, left, side, TILE)).to(tl.float32)


@triton.jit
def _diagonal(entries, TILE: tl.constexpr):
    """Read anew, so that no register holds it through a product."""
    return tl.load(entries + tl.arange(0, TILE), volatile=True)


@triton.jit
def _one_of(number, first, second, third):
    return tl.where(number == 0, first, tl.where(number == 1, second, third))


@triton.jit
def symmetric_product(
    a, a_diagonal, b, b_diagonal, d, d_diagonal, c, c_diagonal, side, alpha, w,
    THIRD: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """C = alpha (A B + w0 A + w1 B + w2 D) + w3 I, for symmetric matrices that commute."""
    number, top, left = _symmetric_place(side, TILE)
    start = number * side
    a += start * side
    b += start * side
    lanes = tl.arange(0, TILE)
    of_a = tl.load(a_diagonal + start + top + lanes) + w[1]
    of_b = tl.load(b_diagonal + start + left + lanes) + w[0]
    # The other terms come first: after the loop there would be no registers left for them.
    total = _rest(b, top, left, side, TILE) * of_a[:, None]
    total += _rest(a, top, left, side, TILE) * of_b[None, :]
    if THIRD:
        total += w[2] * _rest(d + start * side, top, left, side, TILE)
    total = _add_product(total, a, top, side, b, left, side, side, False, False, TILE, DEPTH)
    shift = _diagonal(a_diagonal + start + top, TILE)
    of_b = _diagonal(b_diagonal + start + top, TILE)
    shift = shift * (of_b + w[0]) + w[1] * of_b
    if THIRD:
        shift += w[2] * _diagonal(d_diagonal + start + top, TILE)
    _store_symmetric(
        c + start * side, c_diagonal + start, alpha * total, alpha * shift + w[3],
        top, left, side, TILE,
    )  # fmt: skip


@triton.jit
def twin_squares(
    b, b_diagonal, t, t_diagonal, r, r_diagonal, twins, diagonals, side, alpha, first, second,
    TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Two stacks, one after the other: alpha B B plus a weighted sum of B, T, R and I."""
    number, top, left = _symmetric_place(side, TILE)
    start = number * side
    b += start * side
    lanes = tl.arange(0, TILE)
    both = tl.load(b_diagonal + start + top + lanes)[:, None]
    both += tl.load(b_diagonal + start + left + lanes)[None, :]
    total = _rest(b, top, left, side, TILE) * both
    total = alpha * _add_product(
        total, b, top, side, b, left, side, side, False, False, TILE, DEPTH
    )
    across = side // TILE
    stack = tl.num_programs(0).to(tl.int64) // (across * (across + 1) // 2) * side
    # Real loops, since unrolled the tiles would all be loaded at once, and spill.
    for twin in tl.range(2, num_stages=1, disable_licm=True):
        of_b = _diagonal(b_diagonal + start + top, TILE)
        shift = alpha * of_b * of_b + tl.where(twin == 0, first[3], second[3])
        for term in tl.range(3, num_stages=1, disable_licm=True):
            rest = _one_of(term, b, t + start * side, r + start * side)
            diagonal = _one_of(term, b_diagonal, t_diagonal, r_diagonal)
            was = _one_of(term, first[0], first[1], first[2])
            weight = tl.where(twin == 0, was, _one_of(term, second[0], second[1], second[2]))
            total += (weight - twin * was) * _rest(rest, top, left, side, TILE)
            shift += weight * _diagonal(diagonal + start + top, TILE)
        at = twin * stack + start
        _store_symmetric(twins + at * side, diagonals + at, total, shift, top, left, side, TILE)


@triton.jit(do_not_specialize=["first"])
def multiply(
    x, q, q_diagonal, y, first, rows, cols, alpha,
    TALL: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Y[i] = alpha Q[first + i] X[i], or alpha X[i] Q[first + i] if X is tall."""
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
    tl.store(_tile(y + number * rows * cols, top, left, cols, TILE), (alpha * total).to(tl.float16))


@triton.jit(do_not_specialize=["count"])
def all_steps(x, count, coefficients, unit, STEPS: tl.constexpr, TILE: tl.constexpr):
    """The first `count` of STEPS plain steps, in place, on matrices of one tile. 1 is `unit`.

    A step's three coefficients give its factor as Z = c R (R + b I) + a I.
    """
    entries = _tile(x + tl.program_id(0).to(tl.int64) * TILE * TILE, 0, 0, TILE, TILE)
    iterate = tl.load(entries)
    for step in tl.range(count, disable_licm=True):  # hoisted values would take the last registers
        r, of_r = _split(tl.dot(iterate, tl.trans(iterate)) * (1.0 / unit), TILE)
        a, b, c = 0.0, 0.0, 0.0
        for row in tl.static_range(STEPS):
            a = tl.where(step == row, coefficients[3 * row], a)
            b = tl.where(step == row, coefficients[3 * row + 1], b)
            c = tl.where(step == row, coefficients[3 * row + 2], c)
        weights = of_r + b / 2
        wide = r.to(tl.float32)
        square = tl.dot(r, r, wide * weights[:, None] + wide * weights[None, :])
        z, of_z = _split(square * c, TILE)
        of_z += c * of_r * (of_r + b) + a
        total = tl.dot(z, iterate, of_z[:, None] * iterate.to(tl.float32))
        iterate = (total * (1.0 / unit)).to(tl.float16)
    tl.store(entries, iterate)
