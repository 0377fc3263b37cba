"""The fused MVM kernel: DAC, matrix products, noise, ADC, repeats and the sum over input tiles.

Grid: (block of vectors, group, output tile, block of outputs), with the last index varying fastest.

Loops, from the outermost:

1. Attempts. Each program computes its own block of outputs once. The last program to finish an
   output tile then repeats all outputs of that tile, for as long as any vector requests a repeat.
2. Blocks of outputs: one in the first attempt, and all of the tile in a repeat.
3. Input tiles. Each has its own ADC, so the sum over them follows the conversion.
4. Blocks of input lines, with one `tl.dot` accumulator for each product of the trace.

Memory: blocks have the shape (vectors, lines) for inputs, (lines, outputs) for weights and
(vectors, outputs) for results. `addressing.py` describes the layouts of the input and the output
tensor, `packed_operands.py` those of packed factors, and `mvm_arguments.py` the vector state.
"""

import triton
import triton.language as tl

from ohmtorch.backends.arguments import AxisDescriptor
from ohmtorch.backends.gpu.addressing import (
    assume_multiple,
    get_line_offsets,
    get_vector_pointers,
    load_lines,
    load_tile_bounds,
)
from ohmtorch.backends.gpu.device_functions import draw_normals
from ohmtorch.backends.gpu.gemm import multiply_add, multiply_add_packed
from ohmtorch.backends.gpu.mvm_arguments import (
    ARRIVAL_COUNT,
    ATTEMPT,
    REPEAT_REQUEST,
    MVMArguments,
    get_state_pointers,
    load_statistics,
)
from ohmtorch.backends.gpu.packed_operands import (
    PackedOperand,
    extract_term,
    get_input_slot,
    get_row_pointers,
)

#: The values of `PACKING`. With `PACKED_BOTH` the kernel makes first attempts only.
PACKED_NONE = tl.constexpr(0)
PACKED_WEIGHTS = tl.constexpr(1)
PACKED_BOTH = tl.constexpr(2)


@triton.jit
def _draw_output_noise(
    key: tl.tensor,
    first_output: tl.tensor,
    vectors: tl.tensor,
    tile: tl.tensor,
    attempts: tl.tensor,
    NORMAL_COUNT: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> tl.tuple:
    """Return `NORMAL_COUNT` blocks of standard normals, each of shape (vectors, outputs).

    The four outputs that differ only in bits 0 and 3 share a Philox call. One thread holds all
    four in a tensor core's accumulator layout, so the compiler emits the call only once.
    """
    outputs = tl.arange(0, BLOCK_OUTPUTS)[None, :]
    has_bit_0 = outputs & 1 != 0
    has_bit_3 = outputs & 8 != 0
    blocks = ()
    for index in tl.static_range(NORMAL_COUNT):
        shared_outputs = first_output + (outputs & ~0b1001)
        normals = draw_normals(key, shared_outputs, vectors, tile, attempts + index * 256)
        low_normals = tl.where(has_bit_0, normals[1], normals[0])
        high_normals = tl.where(has_bit_0, normals[3], normals[2])
        blocks = blocks + (tl.where(has_bit_3, high_normals, low_normals),)
    return blocks


@triton.jit
def _load_planes(
    packed: PackedOperand,
    slot: tl.tensor,
    rows: tl.tensor,
    lines: tl.tensor,
    PLANE_COUNT: tl.constexpr,
) -> tl.tuple:
    planes = ()
    for plane in tl.static_range(PLANE_COUNT):
        row_pointers = get_row_pointers(packed, slot * PLANE_COUNT + plane, rows)
        planes = planes + (tl.load(row_pointers + lines),)
    return planes


@triton.jit
def _compute_output_block(
    operands: tl.tuple,
    input_axis: AxisDescriptor,
    output_axis: AxisDescriptor,
    arguments: MVMArguments,
    packed_inputs: PackedOperand,
    packed_weights: PackedOperand,
    group: tl.tensor,
    output_tile: tl.tensor,
    first_output: tl.tensor,
    end_output: tl.tensor,
    vectors: tl.tensor,
    TRACE: tl.constexpr,
    INPUT_LAYOUT: tl.constexpr,
    OUTPUT_LAYOUT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    PACKING: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_VECTORS: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
) -> None:
    """Store one block of outputs, summed over the input tiles, and record requests for repeats."""
    clamped_vectors = tl.minimum(vectors, arguments.end_vector - 1)
    outputs = first_output + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    mask = (outputs < end_output) & (vectors < arguments.end_vector)
    clamped_outputs = tl.minimum(outputs, end_output - 1)
    input_pointers = get_vector_pointers(
        input_axis, group, clamped_vectors, INPUT_LAYOUT, ALIGNMENT
    )
    row_stride = assume_multiple(
        input_axis.cell_stride if TRANSPOSED else output_axis.cell_stride, ALIGNMENT
    )
    total = tl.zeros([BLOCK_VECTORS, BLOCK_OUTPUTS], tl.float32)

    for tile_in_group in tl.range(input_axis.tile_count, disable_licm=True):
        input_tile = group * input_axis.group_step + tile_in_group
        tile = input_tile * input_axis.tile_stride + output_tile * output_axis.tile_stride
        start, end = load_tile_bounds(input_axis, input_tile, ALIGNMENT)
        statistics = load_statistics(arguments, tile, clamped_vectors, TRACE)
        sums = ()
        attempts = 0
        for _ in tl.static_range(TRACE.product_count):
            sums = sums + (tl.zeros([BLOCK_VECTORS, BLOCK_OUTPUTS], tl.float32),)
        if TRACE.has_repeats and PACKING != PACKED_BOTH:
            attempt_pointers = get_state_pointers(
                arguments, TRACE.statistic_count + ATTEMPT, tile, clamped_vectors
            )
            attempts = tl.load(attempt_pointers, cache_modifier=".cg").to(tl.int32)

        for first_line in range(0, end - start, BLOCK_LINES):
            # The same lines, counted from the tile's start, as a row and as a column.
            input_lines = first_line + tl.arange(0, BLOCK_LINES)[None, :]
            weight_lines = first_line + tl.arange(0, BLOCK_LINES)[:, None]

            if PACKING == PACKED_BOTH:
                slot = get_input_slot(input_axis, group, tile_in_group, tile, TRACE)
                packed_rows = clamped_vectors - arguments.first_vector
                input_planes = _load_planes(
                    packed_inputs, slot, packed_rows, input_lines, TRACE.input_plane_count
                )
            else:
                clamped_inputs = tl.minimum(start + input_lines, end - 1)
                input_coordinates = (0, clamped_inputs, output_tile, input_tile, clamped_vectors)
                values = load_lines(
                    input_axis, input_pointers, start + input_lines, end, INPUT_LAYOUT
                )
                inputs = TRACE.encode_input(
                    operands, input_coordinates, values, statistics, attempts, mask
                )
                input_planes = ()
                for plane in tl.static_range(TRACE.input_plane_count):
                    factor = tl.broadcast_to(inputs[TRACE.input_by_plane[plane]], values.shape)
                    term = extract_term(factor, TRACE.input_term_by_plane[plane])
                    input_planes = input_planes + (term,)

            if PACKING != PACKED_NONE:
                weight_planes = _load_planes(
                    packed_weights,
                    input_tile,
                    clamped_outputs,
                    weight_lines,
                    TRACE.weight_plane_count,
                )
                sums = multiply_add_packed(sums, input_planes, weight_planes, TRACE)
            else:
                cell_mask = (outputs < end_output) & (start + weight_lines < end)
                if TRANSPOSED:
                    weight_pointers = arguments.weights + row_stride.to(tl.int64) * start
                    weight_pointers += weight_lines * row_stride + outputs
                else:
                    weight_pointers = arguments.weights + row_stride.to(tl.int64) * first_output
                    weight_pointers += (outputs - first_output) * row_stride + (
                        start + weight_lines
                    )
                clamped_lines = tl.minimum(start + weight_lines, end - 1)
                cell_coordinates = (clamped_outputs, clamped_lines, output_tile, input_tile, 0)
                raw_weights = tl.load(weight_pointers, cell_mask, 0.0)
                weights = TRACE.transform_weight(operands, cell_coordinates, raw_weights, cell_mask)
                new_sums = ()
                for product in tl.static_range(TRACE.product_count):
                    product_weights = tl.where(cell_mask, weights[product], 0.0)
                    product_inputs = inputs[TRACE.input_by_product[product]]
                    new_sum = multiply_add(
                        sums[product], product_inputs, product_weights, TRACE.precisions[product]
                    )
                    new_sums = new_sums + (new_sum,)
                sums = new_sums

        key = TRACE.get_rng_key(operands, mask)
        noise = _draw_output_noise(
            key, first_output, clamped_vectors, tile, attempts, TRACE.normal_count, BLOCK_OUTPUTS
        )
        vector_coordinates = (0, 0, output_tile, input_tile, clamped_vectors)
        vector_mask = vectors < arguments.end_vector
        TRACE.store_vector_results(operands, vector_coordinates, statistics, attempts, vector_mask)
        output_coordinates = (clamped_outputs, 0, output_tile, input_tile, clamped_vectors)
        result, requests_repeat = TRACE.convert_output(
            operands, output_coordinates, sums, statistics, attempts, noise, mask
        )
        total += result
        if TRACE.has_repeats:
            # With packed inputs, the next launch starts directly at attempt 1.
            field = TRACE.statistic_count + (ATTEMPT if PACKING == PACKED_BOTH else REPEAT_REQUEST)
            needs_repeat = tl.max((requests_repeat & mask).to(tl.int32), 1, keep_dims=True) > 0
            tl.store(get_state_pointers(arguments, field, tile, clamped_vectors), 1.0, needs_repeat)

    output_vectors = clamped_vectors - arguments.output_origin
    output_pointers = get_vector_pointers(
        output_axis, group, output_vectors, OUTPUT_LAYOUT, ALIGNMENT
    )
    tl.store(output_pointers + get_line_offsets(output_axis, outputs, OUTPUT_LAYOUT), total, mask)


@triton.jit
def _has_pending_repeats(
    input_axis: AxisDescriptor,
    arguments: MVMArguments,
    first_tile: tl.tensor,
    vectors: tl.tensor,
    STATISTIC_COUNT: tl.constexpr,
) -> tl.tensor:
    """Return whether any of `vectors` is past attempt 0 on any input tile."""
    attempt_sums = tl.zeros(vectors.shape, tl.float32)
    for tile_in_group in range(input_axis.tile_count):
        tile = first_tile + tile_in_group * input_axis.tile_stride
        attempt_pointers = get_state_pointers(arguments, STATISTIC_COUNT + ATTEMPT, tile, vectors)
        attempt_sums += tl.load(attempt_pointers, vectors < arguments.end_vector, 0.0)
    return tl.max(attempt_sums) > 0


@triton.jit
def _start_next_attempt(
    input_axis: AxisDescriptor,
    arguments: MVMArguments,
    first_tile: tl.tensor,
    vectors: tl.tensor,
    STATISTIC_COUNT: tl.constexpr,
) -> tl.tensor:
    """Increment the attempt of each vector that has requested a repeat; return whether any has."""
    request_counts = tl.zeros(vectors.shape, tl.float32)
    for tile_in_group in range(input_axis.tile_count):
        tile = first_tile + tile_in_group * input_axis.tile_stride
        request_pointers = get_state_pointers(
            arguments, STATISTIC_COUNT + REPEAT_REQUEST, tile, vectors
        )
        attempt_pointers = get_state_pointers(arguments, STATISTIC_COUNT + ATTEMPT, tile, vectors)
        requests = tl.load(
            request_pointers, vectors < arguments.end_vector, 0.0, cache_modifier=".cg"
        )
        attempts = tl.load(attempt_pointers, requests > 0, 0.0, cache_modifier=".cg")
        tl.debug_barrier()
        tl.store(attempt_pointers, attempts + 1, requests > 0)
        tl.store(request_pointers, 0.0, requests > 0)
        request_counts += requests
    tl.debug_barrier()
    return tl.max(request_counts) > 0


@triton.jit
def mvm_kernel(
    operands: tl.tuple,
    input_axis: AxisDescriptor,
    output_axis: AxisDescriptor,
    arguments: MVMArguments,
    packed_inputs: PackedOperand,
    packed_weights: PackedOperand,
    TRACE: tl.constexpr,
    INPUT_LAYOUT: tl.constexpr,
    OUTPUT_LAYOUT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    PACKING: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_VECTORS: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
) -> None:
    """y[v, i] = sum over input tiles of convert(s_0, s_1, ..., noise), for each vector v.

    Product p of a tile is s_p = sum over its inputs j of transform_p(w[i, j])·encode_p(x[v, j]).

    The noise is a function of the attempt, so when a block is repeated, its vectors that have
    requested no repeat get the same result again.
    """
    blocks_per_tile = arguments.output_blocks_per_tile
    output_block = tl.program_id(0) % blocks_per_tile
    outer_index = tl.program_id(0) // blocks_per_tile
    output_tile_count = arguments.group_count * output_axis.tile_count
    flat_output_tile = outer_index % output_tile_count
    vector_block = outer_index // output_tile_count
    first_vector = arguments.first_vector + vector_block * BLOCK_VECTORS
    vectors = first_vector + tl.arange(0, BLOCK_VECTORS)[:, None]
    group = flat_output_tile // output_axis.tile_count
    output_tile = group * output_axis.group_step + flat_output_tile % output_axis.tile_count
    first_input_tile = group * input_axis.group_step
    first_tile = first_input_tile * input_axis.tile_stride + output_tile * output_axis.tile_stride
    tile_start, tile_end = load_tile_bounds(output_axis, output_tile, ALIGNMENT)

    output_start = tile_start + output_block * BLOCK_OUTPUTS
    output_end = tl.minimum(output_start + BLOCK_OUTPUTS, tile_end)
    unfinished_program_count = blocks_per_tile - 1
    has_work = blocks_per_tile > 0  # true, but a run-time value as the loop requires
    if TRACE.has_repeats and PACKING == PACKED_WEIGHTS:  # noqa: SIM102  a compile-time condition
        if arguments.repeats_only:
            has_work = _has_pending_repeats(
                input_axis, arguments, first_tile, vectors, TRACE.statistic_count
            )
    while has_work:
        for first_output in tl.range(output_start, output_end, BLOCK_OUTPUTS, disable_licm=True):
            _compute_output_block(
                operands,
                input_axis,
                output_axis,
                arguments,
                packed_inputs,
                packed_weights,
                group,
                output_tile,
                assume_multiple(first_output, ALIGNMENT),
                tile_end,
                vectors,
                TRACE,
                INPUT_LAYOUT,
                OUTPUT_LAYOUT,
                TRANSPOSED,
                ALIGNMENT,
                PACKING,
                BLOCK_OUTPUTS,
                BLOCK_VECTORS,
                BLOCK_LINES,
            )
        has_work = blocks_per_tile < 0  # false
        if TRACE.has_repeats and PACKING != PACKED_BOTH:
            tl.debug_barrier()
            if unfinished_program_count > 0:
                arrival_pointer = get_state_pointers(
                    arguments, TRACE.statistic_count + ARRIVAL_COUNT, first_tile, first_vector
                )
                unfinished_program_count -= tl.atomic_add(arrival_pointer, 1.0).to(tl.int32)
            if unfinished_program_count == 0:
                has_work = _start_next_attempt(
                    input_axis, arguments, first_tile, vectors, TRACE.statistic_count
                )
            output_start = tile_start
            output_end = tile_end
