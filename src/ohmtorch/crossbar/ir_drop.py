"""The operands of an analog product with time-stepped IR drop."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ohmtorch.errors import ConfigError
from ohmtorch.layout.tiling import Tiling
from ohmtorch.noise_models.conductance_mapping import (
    BaseConductanceConverter,
    SingleDeviceConductanceConverter,
)
from ohmtorch.readout.ir_drop import IOParametersIRDropT, add_read_noise, compute_effective_currents


def compute_ir_drop_operands(
    io: IOParametersIRDropT,
    converter: BaseConductanceConverter,
    weights: Tensor,
    tiling: Tiling,
    wire_length: int,
    compute_mean_codes: Callable[[int], Tensor],
) -> dict[str, Tensor]:
    """Solve the wires of each tile, and return the operands of `compute_time_stepped_current`.

    Args:
        io: The settings of the forward pass.
        converter: Maps `weights` to pairs of conductances.
        weights: The effective weights.
        tiling: The tiling of `weights`.
        wire_length: The number of cells along one output wire.
        compute_mean_codes: Takes the index of an input pass, and returns each cell's mean input
            magnitude over the batch. It is called only with `io.apply_xdep_pcm_read_noise`.

    Returns:
        Three tensors for each pair of devices in a cell. With read noise there is one matrix for
        each input pass, and otherwise one for all passes.

        - `stepped_currents_<pair>`: The cell currents, as (matrices, rows, columns).
        - `stepped_rest_<pair>`: The idle currents, as (matrices, column tiles, rows).
        - `stepped_gain_<pair>`: The weight for each unit of conductance, for each tile.

    Raises:
        ConfigError: If `converter` does not map a weight to pairs of devices.
    """
    mean_codes_by_matrix: Sequence[Tensor | None] = [None]
    if io.apply_xdep_pcm_read_noise:
        pass_count = len(io.get_input_passes())
        mean_codes_by_matrix = [compute_mean_codes(index) for index in range(pass_count)]
    matrix_count = len(mean_codes_by_matrix)
    row_count, column_count = tiling.shape
    shapes = {
        "currents": (matrix_count, row_count, column_count),
        "rest": (matrix_count, tiling.columns.tile_count, row_count),
        "gain": tiling.grid,
    }
    operands: dict[str, Tensor] = {}

    def get_operand(kind: str, pair_index: int) -> Tensor:
        name = f"stepped_{kind}_{pair_index}"
        if name not in operands:
            operands[name] = weights.new_empty(shapes[kind])
        return operands[name]

    for tile_index, cells in tiling.list_blocks():
        column_tile = tile_index[1]
        row_slice = cells[0]
        for pair_index, (pair, gain) in enumerate(_map_to_pairs(converter, weights[cells])):
            cell_currents = get_operand("currents", pair_index)
            idle_currents = get_operand("rest", pair_index)
            get_operand("gain", pair_index)[tile_index] = gain
            for matrix_index, mean_codes in enumerate(mean_codes_by_matrix):
                g_plus, g_minus = pair
                if mean_codes is not None:
                    g_plus, g_minus = add_read_noise(io, g_plus, g_minus, mean_codes[cells])
                active, idle = compute_effective_currents(io, g_plus, g_minus, wire_length)
                cell_currents[matrix_index][cells] = active
                idle_currents[matrix_index, column_tile, row_slice] = idle
    return operands


def _map_to_pairs(
    converter: BaseConductanceConverter, tile_weights: Tensor
) -> list[tuple[list[Tensor], Tensor]]:
    """Return the two conductances of each pair, and the weight for each unit of conductance."""
    conductances, params = converter.convert_to_conductances(tile_weights)
    significances = getattr(converter, "f_lst", [1.0])
    if isinstance(converter, SingleDeviceConductanceConverter):
        conductances += converter.split(0 * conductances[0], params)  # The reference devices.
    if len(conductances) != 2 * len(significances) or "scale_ratio" not in params:
        raise ConfigError(
            f"time-stepped IR drop needs pairs of devices, not {type(converter).__name__}"
        )
    return [
        (conductances[2 * index : 2 * index + 2], significance / params["scale_ratio"])
        for index, significance in enumerate(significances)
    ]
