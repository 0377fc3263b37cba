"""The object `tile.tile`, which in aihwkit is the compiled simulator."""

from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ohmtorch.algorithms.samples import Samples
from ohmtorch.crossbar.matrices import disable_scaling
from ohmtorch.crossbar.updates import apply_samples
from ohmtorch.crossbar.weight_writes import write_stored_weights
from ohmtorch.errors import ShapeError
from ohmtorch.tiles.tile import Tile


class RawTile:
    """Operates on a tile's stored matrix: without digital scales, and with any bias column.

    Other attributes are forwarded to the tile. In `forward`, `backward` and `update`, `bias` means
    that the input side lacks the bias column, `x_trans` and `d_trans` mean that the input side and
    the output side are transposed, and `non_blocking` has no effect.
    """

    def __init__(self, tile: Tile) -> None:
        self._tile = tile

    def __getattr__(self, name: str) -> Any:
        # `object.__getattribute__` avoids infinite recursion while a copy has no `_tile` yet.
        return getattr(object.__getattribute__(self, "_tile"), name)

    def __repr__(self) -> str:
        return Tile.__repr__(self._tile)

    get_info = __repr__
    get_brief_info = __repr__

    def get_x_size(self) -> int:
        """Return the number of inputs, including any bias column."""
        return self._tile.in_size + self._tile.layer.analog_module.plan.has_bias_column

    def get_d_size(self) -> int:
        """Return the number of outputs."""
        return self._tile.out_size

    def get_weights(self) -> Tensor:
        """Return a CPU copy of the stored matrix, of shape (d_size, x_size)."""
        weights, bias = Tile.get_weights(self._tile, apply_weight_scaling=False)
        if self._tile.layer.analog_module.plan.has_bias_column and bias is not None:
            return torch.column_stack([weights, bias])
        return weights

    def set_weights(self, weights: ArrayLike) -> None:
        """Write the stored matrix, of shape (d_size, x_size), within the devices' bounds."""
        matrix = torch.as_tensor(weights)
        expected_shape = (self.get_d_size(), self.get_x_size())
        if matrix.shape != expected_shape:
            raise ShapeError(
                f"expected weights of shape {expected_shape}, got {tuple(matrix.shape)}"
            )
        with self._tile.open_crossbar(writes=True) as crossbar:
            write_stored_weights(crossbar, matrix.detach())

    def set_weights_uniform_random(self, bmin: float = -0.1, bmax: float = 0.1) -> None:
        """Write weights drawn uniformly between `bmin` and `bmax`."""
        self.set_weights(torch.empty(self.get_d_size(), self.get_x_size()).uniform_(bmin, bmax))

    def get_hidden_parameter_names(self) -> list[str]:
        """Return the names of the hidden parameters, in the order of `get_hidden_parameters`."""
        return list(self._tile.get_hidden_parameters())

    def get_hidden_parameters(self) -> Tensor:
        """Return the hidden parameters, stacked along the first dimension."""
        parameters = list(self._tile.get_hidden_parameters().values())
        return torch.stack(parameters) if parameters else torch.empty(0)

    def set_hidden_parameters(self, params: Tensor) -> None:
        """Write the hidden parameters, stacked as by `get_hidden_parameters`."""
        names = self.get_hidden_parameter_names()
        if len(params) != len(names):
            raise ShapeError(f"expected {len(names)} hidden parameters, got {len(params)}")
        self._tile.set_hidden_parameters(dict(zip(names, params, strict=True)))

    def forward(
        self,
        x_input: Tensor,
        bias: bool = False,
        x_trans: bool = False,
        d_trans: bool = False,
        is_test: bool = False,
        non_blocking: bool = False,
    ) -> Tensor:
        """Return the analog product with the stored matrix, in evaluation mode if `is_test`."""
        x = _prepare_inputs(x_input, is_transposed=x_trans, appends_ones=bias)
        output = self._compute_mvm(x, transposed=False, training=not is_test)
        return output.t() if d_trans else output

    def backward(
        self,
        d_input: Tensor,
        bias: bool = False,
        d_trans: bool = False,
        x_trans: bool = False,
        non_blocking: bool = False,
    ) -> Tensor:
        """Return the analog product with the transposed stored matrix."""
        d = d_input.t() if d_trans else d_input
        output = self._compute_mvm(d, transposed=True, training=True)
        if bias:
            output = output[..., :-1]
        return output.t() if x_trans else output

    def update(
        self,
        x_input: Tensor,
        d_input: Tensor,
        bias: bool = False,
        x_trans: bool = False,
        d_trans: bool = False,
        non_blocking: bool = False,
    ) -> None:
        """Apply the update `-learning_rate * d_input.T @ x_input` through the devices."""
        tile = self._tile
        x = _prepare_inputs(x_input, is_transposed=x_trans, appends_ones=bias)
        x = tile.to_vector_matrix(x, self.get_x_size())
        d = d_input.t() if d_trans else d_input
        d = tile.to_vector_matrix(d, tile.out_size).to(x.dtype)
        with tile.open_crossbar(writes=True) as crossbar, disable_scaling(crossbar):
            samples = Samples.from_matrices(x, d, {})
            apply_samples(crossbar, [samples], crossbar.host_state.learning_rate)

    def _compute_mvm(self, vectors: Tensor, transposed: bool, training: bool) -> Tensor:
        input_size = self.get_d_size() if transposed else self.get_x_size()
        output_size = self.get_x_size() if transposed else self.get_d_size()
        matrix = self._tile.to_vector_matrix(vectors, input_size)
        with self._tile.open_crossbar() as crossbar, disable_scaling(crossbar):
            output = self._tile.multiply_rows(
                crossbar, matrix, transposed, training, has_digital_scales=False
            )
        return output.view(*vectors.shape[:-1], output_size).to(vectors.dtype)


def _prepare_inputs(x_input: Tensor, is_transposed: bool, appends_ones: bool) -> Tensor:
    x = x_input.t() if is_transposed else x_input
    return torch.nn.functional.pad(x, (0, 1), value=1) if appends_ones else x
