"""Plans the launches of an MVM.

1. `abs_max.py` computes each vector's statistics, if the trace has any.
2. For a large batch on large tiles, `packed_operands.py` packs the weights, and with many outputs
   also the inputs.
3. `mvm_kernel.py` computes the outputs. Packed inputs hold only the first attempt, so a second
   launch then makes the repeats.
4. If the outputs are overlapping patches, `fold.py` sums them into images.

The inputs are packed, multiplied and folded in chunks of vectors that fit into the scratch memory.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.backends.arguments import describe_axis
from ohmtorch.backends.gpu.abs_max import compute_statistics
from ohmtorch.backends.gpu.addressing import CHANNELS_FIRST, MATRIX, get_alignment, get_layout_kind
from ohmtorch.backends.gpu.fold import fold_patches
from ohmtorch.backends.gpu.limits import ResourceLimitError
from ohmtorch.backends.gpu.mvm_arguments import REPEAT_FIELD_COUNT, create_mvm_arguments
from ohmtorch.backends.gpu.mvm_kernel import PACKED_BOTH, PACKED_NONE, PACKED_WEIGHTS, mvm_kernel
from ohmtorch.backends.gpu.packed_operands import (
    PackedOperand,
    add_packing_constexprs,
    describe_packed_operand,
    pack_inputs,
    pack_weights,
)
from ohmtorch.backends.gpu.runtime import Launcher, LaunchOptions, get_launcher
from ohmtorch.errors import ShapeError
from ohmtorch.layout.rounding import divide_up, round_up
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import MAX_COUNT, Vectors, get_scratch_bytes, split_range
from ohmtorch.tracing.graph import Trace
from ohmtorch.tracing.lowering import trace_mvm
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.specs import MVMSpec

#: The smallest batch for which any operand is packed.
_MIN_PACKED_VECTOR_COUNT = 512
#: The smallest tiles for which packing is faster: the inputs and the outputs that packed weights
#: require, and the outputs that packed inputs require.
_MIN_PACKED_TILE_SIZES = (32, 32, 256)
_MAX_PACKED_PRODUCT_COUNT = 16
#: The pitch of a packed operand is a multiple of this.
_PITCH_MULTIPLE = 64
#: Pairs of (lines, stages) for two packed operands, from the fastest to the smallest.
_PIPELINE_CHOICES = ((64, 3), (64, 2), (32, 2), (16, 2))
#: The shared memory that is left for uses other than the pipeline.
_RESERVED_SHARED_BYTES = 2**14
#: The smallest dimension that `tl.dot` accepts.
_MINIMUM_BLOCK_SIZE = 16


class _BlockConfig(NamedTuple):
    #: The value of `PACKED_NONE`, `PACKED_WEIGHTS` or `PACKED_BOTH`.
    packing: int
    outputs: int
    vectors: int
    lines: int
    warp_count: int = 4
    stage_count: int = 1

    def get_constants(self) -> tuple[int, int, int, int]:
        """Return the last four constexpr arguments of `mvm_kernel`."""
        return self.packing, self.outputs, self.vectors, self.lines


def compute_mvm(
    spec: MVMSpec,
    tiling: Tiling,
    weights: Tensor,
    inputs: Vectors,
    outputs: Vectors,
    operands: Operands,
) -> None:
    """Implement `Backend.compute_mvm`."""

    def create_trace() -> Trace:
        trace, _ = trace_mvm(spec, operands)
        return add_packing_constexprs(trace)

    launcher = get_launcher(spec, weights.device, operands, create_trace)
    launch = partial(
        _launch_mvm, launcher, spec.transposed, tiling, weights, inputs, outputs, operands
    )
    while True:
        try:
            # Both variants are compiled now, so that a later batch size compiles nothing.
            launcher.precompile_kernels(
                (tiling, get_layout_kind(inputs.layout)),
                partial(launch, is_large_batch=False),
                partial(launch, is_large_batch=True),
            )
            launch(is_large_batch=inputs.vector_count >= _MIN_PACKED_VECTOR_COUNT)
            return
        except ResourceLimitError as error:  # memory use is known only after compilation
            block_constants = error.constants[-4:]
            if error.kernel is not mvm_kernel or block_constants in launcher.oversized_blocks:
                raise
            launcher.oversized_blocks.add(block_constants)


def _select_blocks(
    launcher: Launcher, is_large_batch: bool, tile_inputs: int, tile_outputs: int, layout_kind: int
) -> list[_BlockConfig]:
    """Return one configuration for each launch of `mvm_kernel` on a chunk of vectors."""
    min_inputs, min_outputs, min_outputs_to_pack_inputs = _MIN_PACKED_TILE_SIZES
    constexprs = launcher.constexprs
    product_count = constexprs["product_count"]
    # Each product has an accumulator, and all of them must fit into registers.
    block_outputs = 64 if product_count <= 4 else 32 if product_count <= 8 else 16

    packs_weights = (
        is_large_batch
        and tile_inputs >= min_inputs
        and tile_outputs >= min_outputs
        and product_count <= _MAX_PACKED_PRODUCT_COUNT
    )
    if not packs_weights:
        if layout_kind != MATRIX.value or product_count > 1 or tile_inputs < min_inputs:
            return [_BlockConfig(PACKED_NONE.value, block_outputs, vectors=64, lines=32)]
        return [_BlockConfig(PACKED_NONE.value, outputs=16, vectors=16, lines=128, stage_count=2)]

    if product_count == 1 and 64 < tile_outputs <= 128:
        weights_only = _BlockConfig(PACKED_WEIGHTS.value, outputs=128, vectors=64, lines=32)
    else:
        lines = 64 if product_count == 1 else 32
        weights_only = _BlockConfig(PACKED_WEIGHTS.value, block_outputs, vectors=64, lines=lines)
    if tile_outputs < min_outputs_to_pack_inputs:
        return [weights_only]

    if product_count == 1 and not constexprs["has_output_stores"]:
        block_outputs = 128
    block_vectors = 128
    bytes_per_line = 2 * (
        block_vectors * constexprs["input_plane_count"]
        + block_outputs * constexprs["weight_plane_count"]
    )
    available_bytes = launcher.limits.shared_bytes - _RESERVED_SHARED_BYTES
    for lines, stage_count in _PIPELINE_CHOICES:
        if bytes_per_line * lines * stage_count <= available_bytes:
            both = _BlockConfig(
                PACKED_BOTH.value,
                block_outputs,
                block_vectors,
                lines,
                warp_count=8,
                stage_count=stage_count,
            )
            return [both, weights_only] if constexprs["has_repeats"] else [both]
    return [weights_only]


def _shrink_block(block: _BlockConfig) -> _BlockConfig | None:
    """Halve the first dimension that is above the minimum, or return None if there is none."""
    for dimension in ("outputs", "vectors", "lines"):
        size = getattr(block, dimension)
        if size > _MINIMUM_BLOCK_SIZE:
            return block._replace(**{dimension: size // 2})
    return None


def _fit_block(launcher: Launcher, block: _BlockConfig) -> _BlockConfig:
    """Shrink `block` until it is not among the launcher's oversized blocks."""
    while block.get_constants() in launcher.oversized_blocks:
        smaller_block = _shrink_block(block)
        if smaller_block is None:
            break
        block = smaller_block
    return block


def _launch_mvm(
    launcher: Launcher,
    transposed: bool,
    tiling: Tiling,
    weights: Tensor,
    inputs: Vectors,
    outputs: Vectors,
    operands: Operands,
    is_large_batch: bool,
) -> None:
    constexprs = launcher.constexprs
    vector_count = inputs.vector_count
    operand_words = launcher.bind_operands(operands)
    input_axis = describe_axis(inputs, tiling, transposed)
    output_axis = describe_axis(outputs, tiling, not transposed)
    input_lines = tiling.rows if transposed else tiling.columns
    output_lines = tiling.columns if transposed else tiling.rows
    input_layout = get_layout_kind(inputs.layout)
    output_layout = MATRIX.value if input_layout == MATRIX.value else CHANNELS_FIRST.value

    # Statistics.
    repeat_field_count = REPEAT_FIELD_COUNT if constexprs["has_repeats"] else 0
    state_size = (
        (constexprs["statistic_count"] + repeat_field_count) * tiling.tile_count * vector_count
    )
    vector_state = weights.new_empty(state_size) if state_size else weights
    arguments = create_mvm_arguments(
        tiling, vector_count, vector_state.data_ptr(), weights.data_ptr()
    )
    if state_size:
        compute_statistics(
            launcher,
            operand_words,
            input_axis,
            arguments,
            input_layout,
            transposed,
            repeat_field_count,
        )

    blocks = _select_blocks(
        launcher,
        is_large_batch,
        input_lines.max_tile_size,
        output_lines.max_tile_size,
        input_layout,
    )
    blocks = [_fit_block(launcher, block) for block in blocks]
    packs_weights = blocks[0].packing != PACKED_NONE.value
    packs_inputs = blocks[0].packing == PACKED_BOTH.value
    has_overlapping_outputs = outputs.layout.patch_positions is not None
    alignment = get_alignment(
        tiling, input_layout, input_axis.data, output_axis.data, arguments.weights
    )
    pitch = round_up(input_lines.max_tile_size, _PITCH_MULTIPLE)

    # Packed weights.
    packed_weights = PackedOperand(arguments.weights, row_count=0, pitch=0)  # not read
    packed_inputs = packed_weights
    if packs_weights:
        shape = (input_lines.tile_count, constexprs["weight_plane_count"], output_lines.size, pitch)
        weight_buffer = weights.new_empty(shape, dtype=torch.bfloat16)
        packed_weights = describe_packed_operand(weight_buffer)
        pack_weights(
            launcher,
            operand_words,
            input_axis,
            output_axis,
            arguments,
            packed_weights,
            output_lines.max_tile_size,
            transposed,
        )

    # Chunks, and the buffers that they reuse.
    scratch_bytes = get_scratch_bytes(inputs, outputs, tiling)
    max_chunk_size = vector_count
    chunk_multiple = blocks[0].vectors
    if packs_inputs:
        slot_count = tiling.tile_count
        if constexprs["has_shared_inputs"]:
            slot_count = tiling.groups * input_axis.tile_count
        input_plane_count = slot_count * constexprs["input_plane_count"]
        max_chunk_size = scratch_bytes // (2 * input_plane_count * pitch)
    if has_overlapping_outputs:
        chunk_multiple = output_axis.period  # a chunk consists of complete images
        group_stride = tiling.columns.size * output_axis.period
        image_stride = tiling.groups * group_stride
        if image_stride > MAX_COUNT:
            raise ShapeError(
                f"one image has {image_stride} patch elements; the limit is {MAX_COUNT}"
            )
        max_chunk_size = min(max_chunk_size, scratch_bytes // (4 * image_stride) * chunk_multiple)
    chunks = split_range(0, vector_count, max_chunk_size, chunk_multiple)
    if has_overlapping_outputs:
        patches = weights.new_empty(chunks[0][1] // chunk_multiple, image_stride)
        output_axis = output_axis._replace(
            data=patches.data_ptr(), image_stride=image_stride, group_stride=group_stride
        )
    if packs_inputs:
        input_buffer = weight_buffer.new_empty(input_plane_count, chunks[0][1], pitch)
        packed_inputs = describe_packed_operand(input_buffer)

    for first_vector, end_vector in chunks:
        arguments = arguments._replace(
            first_vector=first_vector,
            end_vector=end_vector,
            output_origin=first_vector if has_overlapping_outputs else 0,
        )
        if packs_inputs:
            pack_inputs(
                launcher,
                operand_words,
                input_axis,
                output_axis,
                arguments,
                packed_inputs,
                input_layout,
                alignment,
            )
        for launch_index, block in enumerate(blocks):
            output_blocks_per_tile = divide_up(output_lines.max_tile_size, block.outputs)
            output_block_count = tiling.groups * output_axis.tile_count * output_blocks_per_tile
            arguments = arguments._replace(
                output_blocks_per_tile=output_blocks_per_tile, repeats_only=launch_index
            )
            launcher.launch(
                mvm_kernel,
                divide_up(end_vector - first_vector, block.vectors) * output_block_count,
                LaunchOptions(block.warp_count, block.stage_count, packs_weights or alignment > 1),
                (operand_words, input_axis, output_axis, arguments, packed_inputs, packed_weights),
                input_layout,
                output_layout,
                transposed,
                alignment,
                *block.get_constants(),
            )
        if has_overlapping_outputs:
            fold_patches(
                patches, outputs, first_vector // chunk_multiple, end_vector // chunk_multiple
            )
