"""Plans and launches the MVM kernel (see `mvm_kernel`).

The vector count decides how the weights reach the multiplication:

| Vectors                    | Weights                                             |
|----------------------------|-----------------------------------------------------|
| Up to 12                   | Not packed (`gemv`)                                 |
| One shard of up to 64      | Packed into scratch memory, one panel at a time     |
| More, or in several shards | Packed by a first launch, and shared by all threads |
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.backends.arguments import AxisDescriptor, describe_axis
from ohmtorch.backends.cpu.blocks import RUN_TABLE_SIZE
from ohmtorch.backends.cpu.gemm import make_gemm_intrinsics
from ohmtorch.backends.cpu.gemv import MAX_GEMV_VECTORS
from ohmtorch.backends.cpu.mvm_kernel import (
    LANE_GROUPS_PER_BATCH,
    MODE_GEMV,
    MODE_PACK_ON_DEMAND,
    MODE_PACK_ONLY,
    MODE_PREPACKED,
    MVMArguments,
    MVMScratch,
    mvm_kernel,
)
from ohmtorch.backends.cpu.packed_operands import assign_operand_formats, compute_plane_size
from ohmtorch.backends.cpu.runtime import Kernel, ceil_divide
from ohmtorch.backends.cpu.simd.llvm import LANES
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Vectors
from ohmtorch.tracing.lowering import trace_mvm
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.specs import MVMSpec

_BATCH_SIZE = LANE_GROUPS_PER_BATCH * LANES
#: A shard of images has at most this many vectors, unless one image has more.
_MAX_IMAGE_SHARD_VECTORS = 256
#: Shard boundaries between images shift the lane groups, and so change the noise. The shard count
#: is therefore rounded to this constant, and not to a function of the thread count.
_IMAGE_SHARD_MULTIPLE = 4


class _Partition(NamedTuple):
    """The division of an MVM into items. The fields are described in `MVMArguments`."""

    shard_count: int
    shard_alignment: int
    tiles_per_item: int


def _partition_work(
    vector_count: int, output_tile_count: int, target: AxisDescriptor, has_overlap: bool
) -> _Partition:
    """Choose shards so that the items divide evenly among the threads.

    Args:
        vector_count: The number of input vectors.
        output_tile_count: The number of output tiles over all groups.
        target: The output axis.
        has_overlap: Whether the outputs are patches that are summed into images.
    """
    if has_overlap:
        # An item owns entire images of one group, so its sums need no lock and have a fixed order.
        alignment = target.period
        max_units_per_shard = max(1, _MAX_IMAGE_SHARD_VECTORS // target.period)
        tiles_per_item = target.tile_count
        shard_multiple = _IMAGE_SHARD_MULTIPLE
    else:
        alignment = LANES
        max_units_per_shard = LANE_GROUPS_PER_BATCH
        tiles_per_item = 1
        thread_count = torch.get_num_threads()
        shard_multiple = thread_count // math.gcd(thread_count, output_tile_count)
    unit_count = ceil_divide(vector_count, alignment)
    shard_count = ceil_divide(unit_count, max_units_per_shard * shard_multiple) * shard_multiple
    return _Partition(min(unit_count, shard_count), alignment, tiles_per_item)


def _compute_scratch_sizes(
    kernel: Kernel, arguments: MVMArguments, max_input_count: int
) -> MVMScratch:
    """Return the size of each buffer, in units of 4 bytes."""
    encoding_count = kernel.constexprs["encoding_count"]
    return MVMScratch(
        input_block=arguments.encoding_stride,
        encoded_inputs=LANE_GROUPS_PER_BATCH * encoding_count * arguments.encoding_stride,
        sums=LANE_GROUPS_PER_BATCH * LANES * kernel.constexprs["product_count"] * LANES,
        vector_statistics=LANE_GROUPS_PER_BATCH * kernel.constexprs["statistic_count"] * LANES,
        output_normals=LANES * kernel.constexprs["normal_count"] * LANES,
        tile_outputs=LANE_GROUPS_PER_BATCH * arguments.output_stride,
        total_outputs=LANE_GROUPS_PER_BATCH * arguments.output_stride,
        panel=arguments.panel_stride,
        weight_block=kernel.constexprs["weight_plane_count"] * LANES * LANES,
        transposed_inputs=encoding_count * MAX_GEMV_VECTORS * (max_input_count + LANES),
        runs=RUN_TABLE_SIZE,
    )


def compute_mvm(
    spec: MVMSpec,
    tiling: Tiling,
    weights: Tensor,
    inputs: Vectors,
    outputs: Vectors,
    operands: Operands,
) -> None:
    """Fill `outputs` with the analog product of `weights` and `inputs`, summed over input tiles."""

    def compile_kernel() -> Kernel:
        trace = assign_operand_formats(*trace_mvm(spec, operands))
        return Kernel(mvm_kernel, trace, make_gemm_intrinsics)

    kernel = spec.get_compiled(("numba", *operands), compile_kernel)
    source = describe_axis(inputs, tiling, rows=spec.transposed)
    target = describe_axis(outputs, tiling, rows=not spec.transposed)
    max_input_count = (tiling.rows if spec.transposed else tiling.columns).max_tile_size
    max_output_count = (tiling.columns if spec.transposed else tiling.rows).max_tile_size
    vector_count = inputs.vector_count
    output_tile_count = tiling.groups * target.tile_count
    has_overlap = outputs.layout.patch_positions is not None
    partition = _partition_work(vector_count, output_tile_count, target, has_overlap)

    plane_count = kernel.constexprs["weight_plane_count"]
    panel_stride = max(1, plane_count * compute_plane_size(max_input_count))
    panels_per_tile = ceil_divide(max_output_count, LANES)
    arguments = MVMArguments(
        weights=weights.data_ptr(),
        weight_row_stride=tiling.columns.size,
        panels=0,
        panel_tile_stride=panels_per_tile * panel_stride,
        panel_stride=panel_stride,
        mode=MODE_PACK_ON_DEMAND,
        vector_count=vector_count,
        shard_count=partition.shard_count,
        shard_alignment=partition.shard_alignment,
        batch_size=_BATCH_SIZE,
        output_tile_count=output_tile_count,
        tiles_per_item=partition.tiles_per_item,
        accumulated_size=outputs.layout.image_stride // tiling.groups if has_overlap else 0,
        # A stride of an odd number of cache lines maps the buffers to different cache sets.
        encoding_stride=((max_input_count + 1) | 1) * LANES,
        output_stride=(max_output_count | 1) * LANES,
    )
    scratch_sizes = _compute_scratch_sizes(kernel, arguments, max_input_count)

    if vector_count <= MAX_GEMV_VECTORS:
        arguments = arguments._replace(mode=MODE_GEMV)
    elif vector_count > _BATCH_SIZE or partition.shard_count > 1:
        panels = weights.new_empty(tiling.tile_count * arguments.panel_tile_stride)
        arguments = arguments._replace(panels=panels.data_ptr(), mode=MODE_PACK_ONLY)
        panel_count = tiling.tile_count * panels_per_tile
        kernel.run(panel_count, scratch_sizes, (*source, *target, *arguments), operands)
        arguments = arguments._replace(mode=MODE_PREPACKED)
    item_count = partition.shard_count * (output_tile_count // partition.tiles_per_item)
    kernel.run(item_count, scratch_sizes, (*source, *target, *arguments), operands)
