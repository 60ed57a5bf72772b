"""What a draft head has to know about its weight's columns before it can round the rows.

Rounding errors are proportional to the length of a row and of a state, so whatever is taken out of
either makes the scores more exact:

- The mean row shifts all logits alike.
- A column with a wide spread is divided by the root of that spread, and the states are multiplied.
- Along two directions the product is computed exactly. The rows vary most along the first. The
  second is the state to which all rows give most nearly the same logit, `covariance^-1 mean`. In
  trained models, that is close to the mean of the real states, which no calibration text could
  give more cheaply.

Sums are in float64, and their results are rounded coarsely. So the order in which devices and ranks
add does not change them, unless the head has fewer rows than columns.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from .._launch import abi

_DIRECTIONS = abi.constant("kDirections")
_KRYLOV_STEPS = 10
_CHUNKS, _LEAST_CHUNK = 128, 1 << 18  # A chunk in float64 is a 32nd of a weight in bfloat16.
_LEAST_SCALE = 2.0**-10

Total = Callable[[Tensor], Tensor]  # adds up a tensor over the ranks


def statistics_of(weight: Tensor, size: int, total: Total) -> Tensor:
    """Return the mean row, the columns' scales and the directions, as rows of float32.

    `weight` has this rank's rows, of the `size` that all ranks have together.
    """
    moments = weight.new_zeros(2, weight.shape[1], dtype=torch.float64)
    for rows in _chunks_of(weight):
        moments[0] += rows.sum(0)
        moments[1] += rows.square_().sum(0)
    mean, square = total(moments) / size
    spread = (square - mean**2).clamp(min=0).sqrt()
    scale = _rounded(
        (spread * len(spread) / spread.sum()).nan_to_num(1).sqrt().clamp(min=_LEAST_SCALE)
    )

    # An engine may have replaced the GPU's matrix products by some that lack float64. So the GPU
    # only multiplies vectors, and the CPU does the rest.
    def covariance_times(given: Tensor) -> Tensor:
        """The covariance is that of the evened columns."""
        vector, product = given.to(scale) / scale, torch.zeros_like(scale)
        for rows in _chunks_of(weight):
            product.addmv_(rows.T, rows.mv(vector))
        return ((total(product) / size - mean * mean.dot(vector)) / scale).cpu()

    directions = _rounded(_directions((mean / scale).cpu(), covariance_times))
    return torch.cat([mean[None], scale[None], directions.to(mean)]).float()


def _chunks_of(weight: Tensor) -> Iterator[Tensor]:
    """Copies of a few rows at a time, in which what is not finite counts as 0."""
    count = max(len(weight) // _CHUNKS, _LEAST_CHUNK // weight.shape[1], 1)
    return (rows.double().nan_to_num_(0, 0, 0) for rows in weight.split(count))


def _rounded(values: Tensor) -> Tensor:
    return values.bfloat16().double()


def _directions(mean: Tensor, covariance_times: Callable[[Tensor], Tensor]) -> Tensor:
    """Lanczos's method finds both in one small subspace, with no matrix of the covariance."""
    basis, products = normalize(mean, dim=0)[None], []
    while True:
        products.append(rest := covariance_times(basis[-1]))
        if len(products) == min(_KRYLOV_STEPS, len(mean)):
            break
        for _ in range(2):  # The second time removes what rounding has left.
            rest = normalize(rest - basis @ rest @ basis, dim=0, eps=1e-300)
        basis = torch.cat([basis, rest[None]])
    variances, axes = torch.linalg.eigh(basis @ torch.stack(products, 1))
    ridge = 1e-3 * variances.abs().median() + 1e-300
    steady = axes @ (axes[0] * ridge / (variances.abs() + ridge))
    widest = axes[:, -1] * (1 if axes[0, -1] >= 0 else -1)
    found = torch.linalg.qr(basis.T @ torch.stack([widest, steady], 1)).Q.T
    return pad(found, (0, 0, 0, _DIRECTIONS - len(found)))
