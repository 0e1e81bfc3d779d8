"""The accuracy contract of `polar`, and the inputs on which it is checked."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn

from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, make_iteration


def relative_error(result, expected):
    expected = expected.detach().double().cpu()
    return float((result.detach().double().cpu() - expected).norm() / expected.norm())


def plain_iteration(y, dtype=torch.float64, coefficients=DEFAULT_COEFFICIENTS, steps=5):
    """The iteration as it is defined, every operation in `dtype`, on one matrix."""
    iteration = make_iteration(coefficients, steps, 1e-7, "auto")
    tall = y.shape[0] > y.shape[1]
    x = (y.T if tall else y).cpu().to(dtype)
    x = x / (x.norm().clamp(min=iteration.eps) * iteration.margin)
    for a, b, c in iteration.steps:
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x


@cache
def largest_singular_value(coefficients, steps):
    """The most that the schedule makes of any singular value in [0, 1]."""
    iteration = make_iteration(coefficients, steps, 1e-7, "auto")
    x = torch.logspace(-12, 0, 200_000, dtype=torch.float64) / iteration.margin
    for a, b, c in iteration.steps:
        x = a * x + b * x**3 + c * x**5
    return float(x.max())


def assert_bounded(result, coefficients=DEFAULT_COEFFICIENTS, steps=5):
    assert result.isfinite().all()
    largest = torch.linalg.matrix_norm(result.double(), 2)
    assert largest <= 1.05 * largest_singular_value(coefficients, steps)


def assert_contract(result, y, coefficients=DEFAULT_COEFFICIENTS, steps=5, degenerate=False):
    """`result` is polar(y) to 0.02 (0.1 on degenerate input), or no worse than plain bfloat16."""
    assert_bounded(result, coefficients, steps)
    exact = plain_iteration(y, torch.float64, coefficients, steps)
    error = relative_error(result, exact)
    if error > (0.1 if degenerate else 0.02):
        assert error <= relative_error(
            plain_iteration(y, torch.bfloat16, coefficients, steps), exact
        )


def degenerate_matrices(rows, cols):
    generator = torch.Generator().manual_seed(rows * cols)

    def gaussian(*shape):
        return torch.randn(shape, generator=generator)

    huge_row, huge_column = gaussian(rows, cols), gaussian(rows, cols)
    huge_row[rows // 2] *= 1e4
    huge_column[:, cols // 2] *= 1e4
    two_levels = torch.full((rows, cols), 0.37)
    two_levels[: rows // 3] = -1.0
    return {
        "constant": torch.full((rows, cols), 0.37),
        "two levels": two_levels,
        "rank 1": gaussian(rows, 1) @ gaussian(1, cols),
        "rank 3": gaussian(rows, 3) @ gaussian(3, cols),
        "huge row": huge_row,
        "huge column": huge_column,
        "identity": torch.eye(rows, cols),
    }


def spiked_matrix(rows, cols, spikes, bulk=0.0041):
    """A few large singular values over many small ones, as in a noisy gradient, with norm 1.

    The default schedule takes 0.0041 to its very peak, so there any error shows as an overshoot.
    """
    size = min(rows, cols)
    values = torch.full((size,), bulk)
    values[: size // 3] = 0.02
    spikes = torch.tensor(spikes, dtype=torch.float32)
    rest = values[len(spikes) :].square().sum()
    values[: len(spikes)] = spikes / spikes.norm() * (1 - rest).sqrt()
    left, right = (torch.linalg.qr(torch.randn(n, size)).Q for n in (rows, cols))
    return left * values @ right.T


def digits():
    """scikit-learn's 1,797 images of 8 x 8, in [0, 1], and their labels."""
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)


@cache
def trained_network():
    """An MLP after 150 steps of AdamW on the digits, holding its last gradients; and AdamW."""
    with torch.random.fork_rng(devices=()), torch.enable_grad():
        torch.manual_seed(0)
        images, labels = digits()
        sizes = (64, 192, 192, 520, 100)
        layers = [m for i in range(4) for m in (nn.Linear(*sizes[i : i + 2]), nn.GELU())]
        model = nn.Sequential(*layers, nn.Linear(100, 10))
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
        for _ in range(150):
            batch = torch.randint(len(images), (128,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return model, optimizer


def real_gradients():
    """Gradients and momenta of a trained network. Unlike Gaussians, they are ill-conditioned."""
    model, optimizer = trained_network()
    matrices = [p for p in model.parameters() if p.ndim == 2]
    return [p.grad.clone() for p in matrices] + [
        optimizer.state[p]["exp_avg"].clone() for p in matrices
    ]
