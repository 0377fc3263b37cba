import math

import numpy as np
import pytest
import torch
from scipy import stats
from support import assert_mean

from ohmtorch import LawError, vocabulary
from ohmtorch.backends import get_backend
from ohmtorch.layout.tiling import Axis, Tiling
from ohmtorch.tracing.lowering import trace_cellwise
from ohmtorch.tracing.operands import Operands, RandomKey
from ohmtorch.tracing.random import philox
from ohmtorch.tracing.specs import CellwiseSpec

TABLE = [2.0, -1.0, 0.5]
#: Pairs of an operation and its NumPy reference.
OPERATIONS = {
    "exp": (vocabulary.exp, np.exp),
    "log": (vocabulary.log, np.log),
    "sqrt": (vocabulary.sqrt, np.sqrt),
    "tanh": (vocabulary.tanh, np.tanh),
    "rint": (vocabulary.rint, np.rint),
    "floor": (vocabulary.floor, np.floor),
    "ceil": (vocabulary.ceil, np.ceil),
    "trunc": (vocabulary.trunc, np.trunc),
    "sign": (vocabulary.sign, lambda x: np.nan_to_num(np.sign(x))),
    "clamp": (lambda x: vocabulary.clamp(x, -1, 2.0), lambda x: np.clip(x, -1, 2)),
    "where": (
        lambda x: vocabulary.where((x > 0) & ~(x >= 2), -x, 3),
        lambda x: np.where((x > 0) & (x < 2), -x, 3),
    ),
    "cube": (lambda x: x**3, lambda x: x**3),
    "integer power": (lambda x: x**-3.0, lambda x: x**-3.0),
    "power": (lambda x: abs(x) ** 1.5 + 2**x, lambda x: abs(x) ** 1.5 + 2**x),
    "interpolate": (
        lambda x: vocabulary.interpolate(TABLE, x),
        lambda x: np.interp(x, [0, 0.5, 1], TABLE),
    ),
}
SPECIAL_VALUES = [0.0, 0.5, 1.5, 2.5, -0.5, -2.5, 1e-20, 0.01, 60.0, 200.0, -200.0, math.nan]


def evaluate_functions(functions, values):
    """Return each function of (ctx, x) on all `values`, computed by the active back end."""
    results = values.new_empty(len(functions), len(values))

    def step(ctx):
        for index, function in enumerate(functions):
            ctx.store("results", (index, ctx.column), function(ctx, ctx.load("values", ctx.column)))

    tiling = Tiling(Axis((0, 1)), Axis((0, len(values))))
    operands = Operands({"values": values, "results": results}, RandomKey(12345))
    get_backend(values).run_cellwise(CellwiseSpec(step), tiling, values.device, operands)
    return results.cpu()


def test_operations_agree_with_numpy(backend):
    values = torch.cat([torch.tensor(SPECIAL_VALUES), 3 * torch.randn(50)])
    results = evaluate_functions(
        [lambda ctx, x, function=function: function(x) for function, _ in OPERATIONS.values()],
        values,
    )
    for (name, (_, reference)), result in zip(OPERATIONS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = reference(values.cpu().double().numpy()).astype(np.float32)
        np.testing.assert_allclose(result.numpy(), expected, 1e-5, 1e-6, err_msg=name)


def test_operations_accept_python_numbers():
    assert vocabulary.clamp(vocabulary.exp(1.0), 0, 5) == pytest.approx(math.e)
    assert vocabulary.interpolate(TABLE, 0.25) == 0.5


def test_philox_matches_the_known_answer_vector():
    """The known-answer vector of Philox4x32-7 for a key and counter of zeros."""
    assert philox(0, (0, 0, 0, 0)) == [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]


def test_draws_have_their_distributions_and_are_independent(backend, scale_sample_count):
    def draw_uniform(ctx, _):
        return ctx.get_stream(ctx.row, ctx.column, ctx.step).uniform()

    def draw_normal(ctx, _):
        return ctx.get_stream(ctx.row, ctx.column, ctx.step).normal()

    functions = [draw_uniform, draw_normal, draw_normal]
    uniform, first, second = evaluate_functions(functions, torch.zeros(scale_sample_count(40_000)))
    assert stats.kstest(uniform.numpy(), "uniform").pvalue > 1e-3
    assert stats.kstest(first.numpy(), "norm").pvalue > 1e-3
    next_cell = first[1:].repeat(2)[: len(first)]
    assert_mean(torch.stack([first * second, next_cell * first], 1), 0.0)


@pytest.mark.parametrize(
    "function, hint",
    [
        (lambda ctx, x: x if x > 0 else -x, "where"),
        (lambda ctx, x: math.exp(x), "vocabulary"),
        (lambda ctx, x: torch.exp(x), "torch.exp"),
        (lambda ctx, x: np.exp(x), "NumPy"),
    ],
)
def test_error_for_untraceable_function_points_at_its_line(function, hint):
    with pytest.raises(LawError, match=hint) as raised:
        evaluate_functions([function], torch.ones(3))
    assert function.__code__.co_firstlineno in [entry.lineno + 1 for entry in raised.traceback]


@pytest.mark.parametrize("enabled", [False, True])
def test_scalar_boolean_operand_masks_a_store(backend, enabled):
    def store_if_enabled(ctx):
        with ctx.only_if(ctx.load("enabled", 0)):
            ctx.store("result", (ctx.row, ctx.column), 1.0)

    result = torch.zeros(2, 3)
    tiling = Tiling(Axis((0, 2)), Axis((0, 3)))
    operands = Operands({"enabled": torch.tensor([enabled]), "result": result}, RandomKey())
    get_backend(result).run_cellwise(
        CellwiseSpec(store_if_enabled), tiling, result.device, operands
    )
    assert result.tolist() == [[float(enabled)] * 3] * 2


def test_error_for_value_from_another_stage_names_the_stage():
    step_noise = []

    def step(ctx):
        step_noise.append(ctx.get_element_stream().normal())
        return (1.0,)

    def pulse(ctx, draw):
        ctx.store("result", (ctx.column,), step_noise[0])

    operands = Operands({"result": torch.zeros(3)}, RandomKey())
    with pytest.raises(LawError, match="stage 'pulse' uses a value"):
        trace_cellwise(CellwiseSpec(step, pulse), operands, carried=False)
