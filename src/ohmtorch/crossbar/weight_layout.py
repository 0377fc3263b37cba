"""The mapping between a layer's parameters and the matrix of its crossbar."""

from typing import NamedTuple

import torch
from torch import Tensor


class WeightLayout(NamedTuple):
    """The shape of a layer's matrix, and the order of its weight's elements."""

    #: The number of outputs of all groups.
    rows: int
    #: The number of inputs of one group, without a bias column.
    columns: int
    has_bias: bool
    groups: int = 1
    #: Tile boundaries are at multiples of this many columns.
    column_alignment: int = 1
    #: If False, the matrix is one tile whatever its size.
    is_splittable: bool = True
    #: Whether the first dimension of the layer's weight indexes inputs.
    has_inputs_first: bool = False
    #: Whether the layer adds a bias after the product, because it has no element for each row.
    has_external_bias: bool = False

    def fits_shape(self, shape: torch.Size) -> bool:
        """Return whether a weight of this shape has the matrix's elements."""
        first_size = self.columns * self.groups if self.has_inputs_first else self.rows
        return shape.numel() == self.rows * self.columns and shape[0] == first_size

    def view_in_matrix_order(self, weight: Tensor) -> Tensor:
        """Return a view of `weight` whose elements are in the row-major order of the matrix."""
        if not self.has_inputs_first:
            return weight
        return weight.unflatten(0, (self.groups, -1)).movedim(1, -1)

    def to_matrix(self, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return the contiguous, detached matrix, with `bias` as its last column.

        The result shares the memory of `weight` where possible.
        """
        matrix = self.view_in_matrix_order(weight.detach()).reshape(self.rows, self.columns)
        return matrix.contiguous() if bias is None else torch.column_stack([matrix, bias.detach()])

    def copy_to_parameters(
        self, matrix: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> None:
        """Copy `matrix` into `weight` and `bias`, without changing their autograd versions."""
        view = self.view_in_matrix_order(weight.data)
        view.copy_(matrix[:, : self.columns].reshape(view.shape))
        if bias is not None:
            bias.data.copy_(matrix[:, -1])

    def to_weight_shape(self, weight: Tensor, matrix: Tensor) -> Tensor:
        """Return `matrix`, such as a gradient, with the shape and the dtype of `weight`."""
        if not self.has_inputs_first:
            return matrix[:, : self.columns].reshape(weight.shape).to(weight.dtype)
        result = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
        self.copy_to_parameters(matrix, result)
        return result
