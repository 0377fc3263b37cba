"""A crossbar as a linear operator for SciPy's solvers."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator
from torch import Tensor

from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.errors import ShapeError
from ohmtorch.nn.linear import AnalogTile
from ohmtorch.tiles.tile import Tile

__all__ = ["AnalogMatrix"]


class AnalogMatrix(LinearOperator):
    """A matrix on one analog tile. Products return a tensor for a tensor, else a NumPy array.

    As in aihwkit, `A @ X` and `D @ A` take a batch of row vectors. `matmat` and `dot` take column
    vectors, as in SciPy.

    Args:
        matrix: A dense or sparse two-dimensional array, or a tensor.
        rpu_config: The tile's config.
        realistic: Whether to call `program_weights` after writing the matrix.
        **to_kwargs: Arguments of `torch.nn.Module.to`, such as `device`.

    Raises:
        ShapeError: If `matrix` is not two-dimensional.
    """

    def __init__(
        self, matrix: Any, rpu_config: RPUConfig, realistic: bool = False, **to_kwargs: Any
    ) -> None:
        weights = torch.as_tensor(matrix.toarray() if hasattr(matrix, "toarray") else matrix)
        if weights.dim() != 2:
            raise ShapeError(f"expected a matrix, got shape {tuple(weights.shape)}")
        super().__init__(np.dtype("float32"), tuple(weights.shape))
        out_size, in_size = weights.shape
        self._tile = AnalogTile(out_size, in_size, rpu_config).to(**to_kwargs)
        self._tile.set_weights(weights, realistic=realistic)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast the tile in place, as `torch.nn.Module.to` does."""
        self._tile.to(*args, **kwargs)
        return self

    def cuda(self, *args: Any, **kwargs: Any) -> Self:
        """Move the tile to a GPU in place."""
        self._tile.cuda(*args, **kwargs)
        return self

    def ger(self, x_matrix: ArrayLike, d_matrix: ArrayLike, alpha: float = 1.0) -> None:
        """Add `alpha * d_matrix.T @ x_matrix` to the matrix, through the devices."""
        x = torch.as_tensor(x_matrix).to(self._tile.weight)
        d = torch.as_tensor(d_matrix).to(self._tile.weight)
        self._tile.set_learning_rate(abs(alpha))
        self._tile.update(x, -d if alpha > 0 else d)  # `update` subtracts

    def _multiply_rows(self, tile_method: Callable[[Tile, Tensor], Tensor], rows: Any) -> Any:
        """Apply `Tile.forward` or `Tile.backward` to row vectors, which may be complex."""
        vectors = rows if torch.is_tensor(rows) else torch.tensor(np.ascontiguousarray(rows))
        if vectors.is_complex():
            real_part = self._multiply_rows(tile_method, rows.real)
            imaginary_part = self._multiply_rows(tile_method, rows.imag)
            return real_part + 1j * imaginary_part
        if not vectors.is_floating_point():
            vectors = vectors.float()
        output = tile_method(self._tile, vectors.to(self._tile.weight.device))
        return output if torch.is_tensor(rows) else output.cpu().numpy()

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, LinearOperator) or np.shape(other)[-1:] != self.shape[1:]:
            return self.dot(other)
        return self._multiply_rows(Tile.forward, other)

    def __rmatmul__(self, other: Any) -> Any:
        return self._multiply_rows(Tile.backward, other)

    def _matmat(self, columns: ArrayLike) -> np.ndarray:
        return self._multiply_rows(Tile.forward, np.asarray(columns).T).T

    def _rmatmat(self, columns: ArrayLike) -> np.ndarray:
        return self._multiply_rows(Tile.backward, np.asarray(columns).T).T

    _matvec = _matmat
    _rmatvec = _rmatmat
