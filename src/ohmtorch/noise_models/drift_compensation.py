"""Drift compensation: a digital factor that restores the output magnitude of a drifted tile."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ohmtorch.config.base import Settings
from ohmtorch.config.serialization import Storable
from ohmtorch.layout.tiling import Axis


class ProbedTile(NamedTuple):
    """The view of a newly programmed tile that `BaseDriftCompensation.init_baseline` receives."""

    in_size: int
    out_size: int
    #: Multiplies a batch of vectors on the analog tile, without any digital scale.
    read: Callable[[Tensor], Tensor]
    #: Multiplies a batch of vectors by the target weights, exactly.
    read_exactly: Callable[[Tensor], Tensor]


class BaseDriftCompensation(Storable):
    """Base class of the drift compensations.

    Probe vectors are sent through each tile after programming and after every drift. `readout`
    reduces their outputs to a magnitude, and the tile's outputs are then multiplied by the first
    magnitude divided by the current one. A subclass overrides `readout`, and may override
    `get_readout_tensor` to choose other probes.

    Example:
        >>> class MaxCompensation(ohmtorch.BaseDriftCompensation):
        ...     def readout(self, out_tensor):
        ...         return out_tensor.abs().max()
        >>> MaxCompensation().apply(torch.tensor([[0.5, -0.1]]), ref_value=torch.tensor(1.0))
        tensor(2.)
    """

    def get_readout_tensor(self, in_size: int) -> Tensor:
        """Create the probe vectors.

        Args:
            in_size: Number of inputs of the tile.

        Returns:
            A tensor of shape (vectors, in_size); by default the identity matrix.
        """
        return torch.eye(in_size)

    def readout(self, out_tensor: Tensor) -> Tensor:
        """Reduce the outputs of the probe vectors to a magnitude.

        Args:
            out_tensor: The outputs, with the shape (vectors, outputs).

        Returns:
            A scalar, or one value for each output.
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement readout")

    def init_baseline(self, tile: ProbedTile) -> Tensor:
        """Measure the reference magnitude, directly after programming.

        Args:
            tile: Has `in_size`, `out_size`, `read(vectors)` for the analog product, and
                `read_exactly(vectors)` for the exact product with the target weights.

        Returns:
            The `ref_value` of `apply`.
        """
        return self.readout(tile.read(self.get_readout_tensor(tile.in_size)))

    def apply(self, forward_output: Tensor, ref_value: Tensor) -> Tensor:
        """Compute the compensation factor.

        Args:
            forward_output: The outputs of the probe vectors after drift.
            ref_value: The result of `init_baseline`.

        Returns:
            The factor on the tile's outputs: `ref_value / readout(forward_output)`.
        """
        return ref_value / self.readout(forward_output)


class GlobalDriftCompensation(BaseDriftCompensation, Settings):
    """Compensates drift with one factor for each tile.

    The factor is mean|Y₀|/mean|Y|, where Y₀ and Y are the analog outputs for one-hot inputs after
    programming and after drift. Each mean is at least 1e-4. See Joshi et al., Nat. Commun.
    11:2473, 2020.

    Example:
        >>> compensation = ohmtorch.GlobalDriftCompensation()
        >>> compensation.readout(torch.tensor([[1.0, -3.0]]))
        tensor(2.)
    """

    #: Whether each output has a separate factor.
    per_output: ClassVar[bool] = False
    #: Whether the baseline is computed from the target weights instead of being measured.
    exact_reference: ClassVar[bool] = False

    def pool_magnitudes(self, magnitudes: Tensor, output_axis: Axis) -> Tensor:
        """Compute the readouts of all tiles of a layer at once.

        Args:
            magnitudes: The mean magnitude of each output, with the shape (input tiles, outputs).
            output_axis: The division of the outputs into tiles.

        Returns:
            The readout that applies to each output, with the shape of `magnitudes`.
        """
        if not self.per_output:
            output_counts = output_axis.get_edges(magnitudes.device).diff()
            tile_means = output_axis.sum(magnitudes, 1) / output_counts
            magnitudes = output_axis.expand_tiles(tile_means, 1)
        return magnitudes.clamp(min=1e-4)

    def readout(self, out_tensor: Tensor) -> Tensor:
        magnitudes = out_tensor.abs().mean(0, keepdim=True)
        readouts = self.pool_magnitudes(magnitudes, Axis((0, magnitudes.numel())))[0]
        return readouts if self.per_output else readouts[0]

    def init_baseline(self, tile: ProbedTile) -> Tensor:
        multiply = tile.read_exactly if self.exact_reference else tile.read
        return self.readout(multiply(self.get_readout_tensor(tile.in_size)))


class GlobalDriftCompensationWithExactReference(GlobalDriftCompensation):
    """A `GlobalDriftCompensation` whose baseline is computed exactly from the target weights.

    Example:
        >>> config = ohmtorch.InferenceRPUConfig()
        >>> config.drift_compensation = ohmtorch.GlobalDriftCompensationWithExactReference()
    """

    exact_reference = True


class PerColumnDriftCompensation(GlobalDriftCompensation):
    """A `GlobalDriftCompensation` with a separate factor for each output of a tile.

    Example:
        >>> ohmtorch.PerColumnDriftCompensation().readout(torch.tensor([[1.0, -3.0]]))
        tensor([1., 3.])
    """

    per_output = True
