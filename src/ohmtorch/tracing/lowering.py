"""Traces each type of kernel spec into the programs that the compiled kernels call.

The docstrings list each program's parameters and results. `coordinates` is the tuple (output,
input, output tile, input tile, step). A program that accesses a cell's fields may have one more
parameter and result; see `cell_programs.py`. The program `get_rng_key` returns the Philox key.
"""

from ohmtorch.tracing.cell_programs import CellProgramBuilder, StagedContext
from ohmtorch.tracing.graph import Nested, Program, Symbol, Trace, make_parameter, to_symbol
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.ops import Kind, Quantity, maximum
from ohmtorch.tracing.specs import (
    AbsMaxSpec,
    CellwiseSpec,
    InputTransformSpec,
    MVMContext,
    MVMSpec,
    Precision,
    PulseUpdateSpec,
    Tolerance,
)
from ohmtorch.tracing.traced_context import ParameterStream, TracedContext


class _TracedReductions:
    """Implements `Reductions`. Each result is a parameter, whose value the kernel computes."""

    def __init__(self) -> None:
        # For each maximum or sum: the running value, and that value after one more block.
        self.statistics: list[Symbol] = []
        self.updated_statistics: list[Symbol] = []
        #: The index of each distinct input factor. Several products may share one.
        self.inputs: dict[Symbol, int] = {}
        # For each matrix product.
        self.products: list[Symbol] = []
        self.weights: list[Symbol] = []
        self.input_indices: list[int] = []
        self.precisions: list[int] = []
        self.tolerances: list[Tolerance | None] = []

    def reduce_max(self, value: Quantity) -> Symbol:
        statistic = make_parameter()
        block_max = Symbol("block_max", Kind.FLOAT, to_symbol(value))
        self.statistics.append(statistic)
        self.updated_statistics.append(maximum(statistic, block_max))
        return statistic

    def reduce_sum(self, value: Quantity) -> Symbol:
        statistic = make_parameter()
        block_sum = Symbol("block_sum", Kind.FLOAT, to_symbol(value))
        self.statistics.append(statistic)
        self.updated_statistics.append(statistic + block_sum)
        return statistic

    def dot(
        self,
        weight: Quantity,
        value: Quantity,
        precision: Precision,
        tolerance: Tolerance | None = None,
    ) -> Symbol:
        product = make_parameter()
        input_index = self.inputs.setdefault(to_symbol(value), len(self.inputs))
        self.products.append(product)
        self.weights.append(to_symbol(weight))
        self.input_indices.append(input_index)
        self.precisions.append(int(precision))
        self.tolerances.append(tolerance)
        return product

    def build_statistics_program(self, ctx: TracedContext, value: Symbol) -> Program:
        return Program([ctx.coordinates, value, self.statistics], [self.updated_statistics])


def trace_mvm(spec: MVMSpec, operands: Operands) -> tuple[Trace, list[Tolerance | None]]:
    """Return the trace of an MVM, and the tolerance of each of its matrix products.

    The tolerances are not constexprs, so new values need no new kernel.

    Programs:
        `update_statistics`: (coordinates, input, statistics) -> statistics
        `encode_input`: (coordinates, input, statistics, attempt) -> input factors
        `transform_weight`: (coordinates, weight) -> the weight factor of each product
        `store_vector_results`: (coordinates, statistics, attempt); runs once for each vector
        `convert_output`: (coordinates, products, statistics, attempt, normals) -> output, repeat
    """
    ctx = TracedContext(operands, spec.transposed)
    reductions = _TracedReductions()
    output_stream = ParameterStream()
    value = make_parameter()
    weight = make_parameter()
    attempt = make_parameter(Kind.INT)
    input_stream = ctx.get_input_stream(attempt)
    mvm = MVMContext(ctx, reductions, value, weight, attempt, input_stream, output_stream)
    output, needs_repeat = spec.compute_output(mvm)

    coordinates = ctx.coordinates
    statistics = reductions.statistics
    output_parameters: list[Nested] = [
        coordinates,
        reductions.products,
        statistics,
        attempt,
        output_stream.parameters,
    ]
    output_results = [to_symbol(output), to_symbol(needs_repeat, Kind.BOOL)]
    output_stores: list[Symbol] = []
    vector_stores: list[Symbol] = []
    stores, _ = ctx.pop_effects()
    for store in stores:
        depends_on_output = Program(output_parameters, [], [store]).uses(ctx.output)
        (output_stores if depends_on_output else vector_stores).append(store)

    programs = {
        "get_rng_key": Program([], [ctx.compute_rng_key()]),
        "update_statistics": reductions.build_statistics_program(ctx, value),
        "encode_input": Program([coordinates, value, statistics, attempt], [[*reductions.inputs]]),
        "transform_weight": Program([coordinates, weight], [reductions.weights]),
        "store_vector_results": Program([coordinates, statistics, attempt], [], vector_stores),
        "convert_output": Program(output_parameters, output_results, output_stores),
    }
    trace = Trace(
        programs,
        transposed=spec.transposed,
        statistic_count=len(statistics),
        product_count=len(reductions.products),
        input_count=len(reductions.inputs),
        input_by_product=tuple(reductions.input_indices),
        precisions=tuple(reductions.precisions),
        normal_count=len(output_stream.parameters),
        has_repeats=needs_repeat is not False,
    )
    return trace, reductions.tolerances


def trace_input_transform(spec: InputTransformSpec, operands: Operands) -> Trace:
    """Return a trace with the program `encode_input` of an MVM that has no statistics."""
    ctx = TracedContext(operands, spec.transposed)
    value = make_parameter()
    unused_attempt = make_parameter(Kind.INT)
    result = to_symbol(spec.transform_input(ctx, value))
    program = Program([ctx.coordinates, value, [], unused_attempt], [[result]])
    return Trace({"encode_input": program}, statistic_count=0, product_count=1)


def trace_abs_max(spec: AbsMaxSpec, operands: Operands) -> Trace:
    """Return a trace with the program `update_statistics` of an MVM that has one statistic."""
    ctx = TracedContext(operands, spec.transposed)
    reductions = _TracedReductions()
    value = make_parameter()
    spec.reduce_vector(reductions, ctx, value)
    return Trace(
        {"update_statistics": reductions.build_statistics_program(ctx, value)}, statistic_count=1
    )


def trace_pulse_update(spec: PulseUpdateSpec, operands: Operands, carried: bool) -> Trace:
    """Return the trace of a pulsed update. With `carried`, a cell's fields are in registers.

    Programs:
        `scale_x`, `scale_d`: (coordinates, element) -> scaled element
        `plan_train`: (coordinates, max |x|, max |d|) -> train length, x gain, d gain
        `compute_x_probability`: (coordinates, scaled x, gain) -> signed probability
        `compute_d_probability`: (coordinates, scaled d, gain) -> signed probability
        `propagate_nan`: (coordinates); its fields are always in memory
        `pulse`: (coordinates, is_up, normals)
        `observe`: (coordinates), whose step is the index of the visit
        `get_due_sample`: (coordinates) -> the sample that this visit follows
    """
    ctx = TracedContext(operands, carried=carried)
    coordinates = ctx.coordinates
    value = make_parameter()
    gain = make_parameter()
    x_abs_max = make_parameter()
    d_abs_max = make_parameter()
    is_up = make_parameter(Kind.BOOL)
    rng_key = ctx.compute_rng_key()
    scaled_x = to_symbol(spec.scale_x(ctx, value))
    scaled_d = to_symbol(spec.scale_d(ctx, value))
    length_and_gains = [*map(to_symbol, spec.plan_train(ctx, x_abs_max, d_abs_max))]
    x_probability = to_symbol(spec.compute_x_probability(ctx, value, gain))
    d_probability = to_symbol(spec.compute_d_probability(ctx, value, gain))
    programs = {
        "get_rng_key": Program([], [rng_key]),
        "scale_x": Program([coordinates, value], [scaled_x]),
        "scale_d": Program([coordinates, value], [scaled_d]),
        "plan_train": Program([coordinates, x_abs_max, d_abs_max], length_and_gains),
        "compute_x_probability": Program([coordinates, value, gain], [x_probability]),
        "compute_d_probability": Program([coordinates, value, gain], [d_probability]),
    }

    nan_builder = CellProgramBuilder(TracedContext(operands))
    spec.propagate_nan(nan_builder.ctx)
    nan_builder.add_function("propagate_nan", [])

    builder = CellProgramBuilder(ctx)
    pulse_stream = ParameterStream()
    spec.pulse(ctx, pulse_stream, is_up)
    builder.add_function("pulse", [is_up, pulse_stream.parameters])
    observer = spec.observer
    if observer:
        observer.observe(ctx, ctx.get_stream(ctx.row, ctx.column, ctx.step))
    builder.add_function("observe", [])
    builder.queries["get_due_sample"] = to_symbol(
        observer.get_due_sample(ctx) if observer else 0, Kind.INT
    )

    programs |= nan_builder.build_programs() | builder.build_programs()
    return Trace(
        programs,
        **builder.constexprs,
        normal_count=len(pulse_stream.parameters),
        observes_columns=bool(observer and observer.columns),
        observes_rows=bool(observer and not observer.columns),
    )


def trace_cellwise(spec: CellwiseSpec, operands: Operands, carried: bool) -> Trace:
    """Return the trace of a cellwise kernel, whose fields are in registers or else staged.

    The constexpr `pulse_mode` is 0 without pulses, 1 for at most one in each step, and else 2.

    Programs:
        `count_steps`: (coordinates) -> step count
        `step`: (coordinates, step normals) -> count, values
        `count_round_pulses`: (coordinates, round index, values) -> the pulse count of that round
        `pulse`: (coordinates, pulse index, values, normals)
        `advance_state`: with `carried`, `step` without its stores, count and values
    """
    if carried:
        ctx = TracedContext(operands, spec.transposed, carried=True)
    else:
        ctx = StagedContext(operands, spec.transposed)
    step_count = to_symbol(spec.steps(ctx))
    programs = {
        "get_rng_key": Program([], [ctx.compute_rng_key()]),
        "count_steps": Program([ctx.coordinates], [step_count]),
    }

    builder = CellProgramBuilder(ctx)
    step_stream = ParameterStream()
    ctx.bulk_stream = step_stream
    count, *values = map(to_symbol, spec.step(ctx) or (0,))
    ctx.bulk_stream = None
    builder.add_function("step", [step_stream.parameters], [count, values])

    index = make_parameter(Kind.INT)  # of a round, or of a pulse
    value_parameters = [make_parameter() for _ in values]
    round_pulse_count = to_symbol(
        spec.count_round_pulses(ctx, index, *value_parameters) if spec.count_round_pulses else 0
    )
    programs["count_round_pulses"] = Program(
        [ctx.coordinates, index, value_parameters], [round_pulse_count]
    )

    pulse_stream = ParameterStream()
    pulse_mode = 0
    if spec.pulse:
        pulse_mode = 1 if spec.single_pulses else 2
        if carried and not spec.single_pulses:  # the GPU kernel supplies noise for one pulse only
            stream = ctx.get_stream(ctx.row, ctx.column, ctx.step, index)
        else:
            stream = pulse_stream
        spec.pulse(ctx, stream, *value_parameters)
    builder.add_function("pulse", [index, value_parameters, pulse_stream.parameters])

    programs |= builder.build_programs()
    if carried:
        step_program = programs["step"]
        programs["advance_state"] = Program(step_program.parameters, step_program.results[:1])
    return Trace(
        programs,
        **builder.constexprs,
        pulse_mode=pulse_mode,
        has_rounds=spec.count_round_pulses is not None,
        has_column_step_counts=not programs["count_steps"].uses(ctx.output),
        field_count=len(ctx.fields),
        step_normal_count=len(step_stream.parameters),
        normal_count=len(pulse_stream.parameters),
    )
