"""Gets and sets the fixed variations of a tile's readout."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import StateTensor
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.mvm import AnalogMVM
from ohmtorch.errors import ArgumentError, TileError
from ohmtorch.readout.periphery import VARIATION_KEYS, get_variation_granularity

#: The only variation that has a value for each cell.
_ASYMMETRY_KEY = "w_asymmetry"


def get_readout_parameters(crossbar: Crossbar, mvm: AnalogMVM) -> dict[str, Tensor]:
    """Return copies on the CPU. "w_asymmetry" has the shape (outputs, inputs) of `mvm`."""
    if len(mvm.prefixes) > 1:
        raise TileError(
            "readout parameters are not available with weight slicing, because each slice has a "
            "separate readout"
        )
    parameters = {}
    for key in VARIATION_KEYS:
        values = crossbar.get_readout_variation(mvm.prefix + key).to("cpu", copy=True)
        if key != _ASYMMETRY_KEY:
            values = values.flatten()
        elif mvm.transposed:
            values = values.T.contiguous()
        parameters[key] = values
    return parameters


def set_readout_parameters(
    crossbar: Crossbar, mvm: AnalogMVM, parameters: Mapping[str, object]
) -> None:
    """Replace some of the readout's variations. An error leaves all of them as they were."""
    old_parameters = get_readout_parameters(crossbar, mvm)
    buffers = {}
    for key, argument in parameters.items():
        if key not in VARIATION_KEYS:
            raise ArgumentError(
                f"a readout has no parameter {key!r}; it has {', '.join(VARIATION_KEYS)}"
            )
        values = _convert_values(key, argument, old_parameters[key].shape)
        if values.cpu().equal(old_parameters[key]):
            continue
        if not mvm.uses_variation(key):
            raise ArgumentError(f"{key} would have no effect under this readout's settings")
        if mvm.transposed and key == _ASYMMETRY_KEY:
            values = values.T
        granularity = get_variation_granularity(key, mvm.transposed)
        values = values.reshape(granularity.get_shape(mvm.tiling)).clone()
        buffers[mvm.prefix + key] = StateTensor(granularity, values)
    crossbar.add_buffers(buffers)


def _convert_values(key: str, argument: object, shape: torch.Size) -> Tensor:
    """Return `argument`, which has this shape or is flattened, as a float32 tensor."""
    values = torch.as_tensor(argument, dtype=torch.float32).detach()
    is_flattened = values.dim() <= 1 and values.numel() == shape.numel()
    if values.shape != shape and not is_flattened:
        raise ArgumentError(f"expected {key} of shape {tuple(shape)}, got {tuple(values.shape)}")
    if not values.isfinite().all():
        raise ArgumentError(f"{key} should be finite, but contains NaN or infinity")
    return values.reshape(shape)
