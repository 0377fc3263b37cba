"""Copies a lane group (up to 16 vectors) between a layer's tensor and a block.

A block has the layout (line, lane): `block[16 * line + lane]` is one element of vector
`first_vector + lane`. The tensor has one of two layouts (see `layout.vectors.Layout`):

- A matrix with one vector per row (`axis.period == 0`). The copy is a series of 16 x 16 transposes.
- Images, whose vectors are convolution patches. Neighbouring patches usually start at consecutive
  addresses, so the lanes are split into runs of such patches, and each run takes one masked vector
  access per line. No im2col matrix is materialized.
"""

from typing import Any

from ohmtorch.backends.arguments import AxisDescriptor, Float32Pointer, Int64Pointer
from ohmtorch.backends.cpu.device_functions import device_function
from ohmtorch.backends.cpu.simd.lanes import (
    add,
    find_lowest_bit,
    load,
    load_masked,
    make_zeros,
    offset_pointer,
    select,
    store,
    store_masked,
)
from ohmtorch.backends.cpu.simd.llvm import LANES
from ohmtorch.backends.cpu.simd.shuffles import gather_lines, transpose

#: The size of the `runs` scratch buffer, in units of 4 bytes: up to 16 pairs of int64.
RUN_TABLE_SIZE = 4 * LANES
#: Neighbouring lines of a patch overlap in memory, and a load stalls on a recent store that it
#: partly covers. `store_block` therefore accumulates lines in steps of this size.
_ACCUMULATION_LINE_STEP = 31


@device_function
def _find_runs(
    axis: AxisDescriptor, first_vector: int, vector_count: int, runs: Int64Pointer
) -> int:
    """Split the lanes into runs of vectors at consecutive addresses, and return the run count.

    Each run is written to `runs` as the pair (offset that lane 0 would have, lane mask).
    """
    image = first_vector // axis.period
    position = first_vector % axis.period
    run_count = 0
    for lane in range(vector_count):
        run_offset = image * axis.image_stride + axis.positions[position] - lane
        if run_count == 0 or runs[2 * run_count - 2] != run_offset:
            runs[2 * run_count] = run_offset
            runs[2 * run_count + 1] = 0
            run_count += 1
        runs[2 * run_count - 1] |= 1 << lane
        position += 1
        if position == axis.period:
            image += 1
            position = 0
    return run_count


@device_function
def transpose_block(source: Any, target: Any) -> None:
    """`shuffles.transpose` as a function, so that its callers can share one copy of the code."""
    transpose(source, target)


@device_function
def load_block(
    axis: AxisDescriptor,
    group: int,
    first_vector: int,
    vector_count: int,
    first_line: int,
    line_count: int,
    block: Float32Pointer,
    runs: Int64Pointer,
) -> None:
    """Set `block[line, lane]` to element `first_line + line` of vector `first_vector + lane`.

    `group` is the group of a grouped convolution. Lanes from `vector_count` on are unspecified.
    """
    data = offset_pointer(axis.data, group * axis.group_stride)
    if axis.period == 0:
        for line in range(0, line_count, LANES):
            source = offset_pointer(data, first_vector * axis.image_stride + first_line + line)
            if vector_count < LANES:
                for stale_line in range(line, min(line + LANES, line_count)):
                    store(block, stale_line * LANES, make_zeros())
            transpose_block(
                (source, axis.image_stride, vector_count),
                (offset_pointer(block, line * LANES), LANES, line_count - line),
            )
        return
    for run in range(_find_runs(axis, first_vector, vector_count, runs)):
        run_start = offset_pointer(data, runs[2 * run])
        line_offsets = offset_pointer(axis.offsets, first_line)
        gather_lines(block, run_start, line_offsets, line_count, runs[2 * run + 1])


@device_function
def store_block(
    axis: AxisDescriptor,
    group: int,
    first_vector: int,
    vector_count: int,
    first_line: int,
    line_count: int,
    block: Float32Pointer,
    runs: Int64Pointer,
    accumulated_size: int,
) -> None:
    """The inverse of `load_block`.

    If `accumulated_size` is not 0, patches overlap and are added to the image. It is the element
    count of one group's channels in one image, which only the calling thread may access.
    """
    data = offset_pointer(axis.data, group * axis.group_stride)
    if axis.period == 0:
        for line in range(0, line_count, LANES):
            target = offset_pointer(data, first_vector * axis.image_stride + first_line + line)
            transpose_block(
                (offset_pointer(block, line * LANES), LANES, line_count - line),
                (target, axis.image_stride, vector_count),
            )
        return
    line_step = min(line_count, _ACCUMULATION_LINE_STEP) if accumulated_size else 1
    for run in range(_find_runs(axis, first_vector, vector_count, runs)):
        run_offset = runs[2 * run]
        mask = runs[2 * run + 1]
        image_start = (run_offset + find_lowest_bit(mask)) // axis.image_stride * axis.image_stride
        for phase in range(line_step):
            for line in range(phase, line_count, line_step):
                offset = run_offset + axis.offsets[first_line + line]
                values = load(block, line * LANES)
                if not accumulated_size:
                    store_masked(data, offset, values, mask)
                elif image_start <= offset <= image_start + accumulated_size - LANES:
                    # All 16 elements belong to this thread, and an unmasked store is faster.
                    increments = select(mask, values, make_zeros())
                    store(data, offset, add(increments, load(data, offset)))
                else:
                    previous = load_masked(data, offset, mask, make_zeros())
                    store_masked(data, offset, add(values, previous), mask)
