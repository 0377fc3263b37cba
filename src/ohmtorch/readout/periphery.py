"""The fixed variations of the readout circuits, drawn once for each tile and direction."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ohmtorch.layout.tiling import Granularity, Tiling
from ohmtorch.readout.adc_models import TableADC
from ohmtorch.readout.parameters import IOParameters
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.ops import Quantity
from ohmtorch.tracing.random import RandomStream

#: The keys of `Tile.get_forward_parameters` and `Tile.get_backward_parameters`.
VARIATION_KEYS = (
    "out_noise_values",
    "out_nonlinearity",
    "out_nonlinearity_factor",
    "v_offset",
    "w_asymmetry",
)
#: The lookup tables of a `TableADC`, which have a last dimension for the table entries.
ADC_TABLE_KEYS = "adc_edges", "adc_values"
_MULTIPLICATIVE_KEYS = "out_nonlinearity_factor", "w_asymmetry", "adc_range"

#: `make_stream(name, shape)` returns a stream of tensors of that shape, seeded by `name`.
type StreamFactory = Callable[[str, tuple[int, ...]], RandomStream]


def get_slice_prefix(prefix: str, slice_index: int) -> str:
    """Return the prefix of the buffer names of one weight slice's periphery."""
    return f"{prefix}slice{slice_index}_" if slice_index else prefix


def get_variation_granularity(key: str, transposed: bool) -> Granularity:
    """Return whether the variation `key` has one value per tile, per cell or per output."""
    if key in ("out_nonlinearity_factor", "average_peak", "adc_range"):
        return Granularity.TILE
    if key == "w_asymmetry":
        return Granularity.CELL
    return Granularity.COLUMN if transposed else Granularity.ROW


def get_nominal_value(io: IOParameters, key: str) -> float:
    """Return the value that applies if no buffer is stored for `key`."""
    if key == "out_noise_values":
        return io.out_noise
    return 1.0 if key in _MULTIPLICATIVE_KEYS else 0.0


def draw_periphery(
    io: IOParameters, tiling: Tiling, transposed: bool, make_stream: StreamFactory
) -> dict[str, Tensor]:
    """Draw the variations that differ from their nominal values, and any ADC lookup tables.

    With ξ a standard normal and B = `io.output_range`:

        out_noise_values = |out_noise·(1 + out_noise_std·ξ)|
        out_nonlinearity = |out_nonlinearity/B·(1 + out_nonlinearity_std·ξ)|
        out_nonlinearity_factor = (1 + slope_calibration·B·(tile mean of the above + r_series))²
        v_offset = v_offset_std·ξ with probability 1/2, and otherwise 0
        w_asymmetry = 1 + w_read_asymmetry_dtod·ξ
    """

    def get_stream(key: str) -> RandomStream:
        return make_stream(key, get_variation_granularity(key, transposed).get_shape(tiling))

    variations: dict[str, Tensor] = {}
    if io.is_exact:
        return variations
    if io.out_noise_std:
        deviation = io.out_noise_std * get_stream("out_noise_values").normal()
        variations["out_noise_values"] = abs(io.out_noise * (1 + deviation))
    if io.out_nonlinearity or io.r_series:
        deviation = io.out_nonlinearity_std * get_stream("out_nonlinearity").normal()
        nonlinearity = abs(io.out_nonlinearity / io.output_range * (1 + deviation))
        output_axis = tiling.columns if transposed else tiling.rows
        output_counts = torch.tensor(output_axis.sizes, device=nonlinearity.device)
        tile_mean = output_axis.sum(nonlinearity, 1) / output_counts
        factor = (1 + io.slope_calibration * io.output_range * (tile_mean + io.r_series)) ** 2
        variations["out_nonlinearity"] = nonlinearity
        variations["out_nonlinearity_factor"] = factor if transposed else factor.T.contiguous()
    if io.v_offset_std:
        stream = get_stream("v_offset")
        variations["v_offset"] = (stream.uniform() < 0.5) * io.v_offset_std * stream.normal()
    if io.w_read_asymmetry_dtod:
        deviation = io.w_read_asymmetry_dtod * get_stream("w_asymmetry").normal()
        variations["w_asymmetry"] = 1 + deviation
    if io.adc:
        variations |= _draw_adc_tables(io.adc, tiling, transposed, make_stream)
    return variations


def _draw_adc_tables(
    adc: TableADC, tiling: Tiling, transposed: bool, make_stream: StreamFactory
) -> dict[str, Tensor]:
    """Return each output's lookup table, with the shape (input tiles, outputs, table entries)."""
    input_axis = tiling.rows if transposed else tiling.columns
    output_axis = tiling.columns if transposed else tiling.rows
    # Subclasses declare this field, because its position among their arguments differs.
    columns_per_adc: int = adc.columns_per_adc  # type: ignore[attr-defined]
    converter_count = math.ceil(output_axis.max_tile_size / columns_per_adc)

    def draw_mismatch(stream_name: str, count: int) -> Tensor:
        return (
            make_stream(stream_name, (tiling.tile_count, converter_count, count)).normal().double()
        )

    edges, values = adc.staircase(draw_mismatch).pad_to_size(adc.table_size)
    edges = torch.constant_pad_nd(edges, (0, 1), torch.inf)
    converter_indices = torch.arange(output_axis.max_tile_size, device="cpu") // columns_per_adc
    tables = {}
    for key, table in zip(ADC_TABLE_KEYS, (edges, values), strict=True):
        tile_tables = table.float()[:, converter_indices].unflatten(0, (input_axis.tile_count, -1))
        tables[key] = output_axis.unpad_tiles(tile_tables, 1)
    return tables


@dataclass(frozen=True)
class Periphery:
    """Gives a kernel function access to the buffers of one readout, whose names share `prefix`."""

    ctx: ElementContext
    prefix: str
    #: The largest input count of any tile; 0 if it is unknown.
    max_input_count: int = 0

    def has_buffer(self, key: str) -> bool:
        return self.ctx.has_buffer(self.prefix + key)

    def select_slice(self, slice_index: int) -> "Periphery":
        return replace(self, prefix=get_slice_prefix(self.prefix, slice_index))

    def load_output_value(self, key: str, *index: Quantity) -> Quantity:
        return self.ctx.load(self.prefix + key, self.ctx.input_tile, self.ctx.output, *index)

    def load_tile_value(self, key: str) -> Quantity:
        return self.ctx.load(self.prefix + key, *self.ctx.tile)

    def load_cell_value(self, key: str) -> Quantity:
        return self.ctx.load(self.prefix + key, self.ctx.row, self.ctx.column)
