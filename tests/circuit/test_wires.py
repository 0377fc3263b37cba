"""The wire solver, compared with sparse nodal analysis and with ngspice."""

import itertools
import re
import shutil
import subprocess

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_near,
    make_inference_config,
    make_linear_with_weights,
    make_noiseless_io,
    make_zero_noise_model,
)

import ohmtorch as om
from ohmtorch.circuit.wires import solve_effective_conductances
from ohmtorch.layout.tiling import Axis, Tiling


def generate_resistors(conductances, wires):
    """Yield (node, node, Ω). Input j is driven at node "d<j>", and output i is sensed at "s<i>"."""
    output_count, input_count = conductances.shape
    for i, j in itertools.product(range(output_count), range(input_count)):
        row_node = f"r{i}_{j}"
        column_node = f"c{i}_{j}"
        yield row_node, column_node, 1e6 / float(conductances[i, j])
        if i == 0:
            yield row_node, f"d{j}", wires.r_row + wires.r_driver
        else:
            yield row_node, f"r{i - 1}_{j}", wires.r_row
        if j == 0:
            yield column_node, f"s{i}", wires.r_column + wires.r_sense
        else:
            yield column_node, f"c{i}_{j - 1}", wires.r_column


def solve_nodal_equations(conductances, wires):
    """Return the effective conductances in µS, from a sparse LU factorization."""
    output_count, input_count = conductances.shape
    resistors = list(generate_resistors(conductances.cpu(), wires))
    terminals = [f"d{j}" for j in range(input_count)] + [f"s{i}" for i in range(output_count)]
    endpoints = [node for resistor in resistors for node in resistor[:2]]
    node_indices = {node: index for index, node in enumerate(dict.fromkeys(terminals + endpoints))}
    resistor_indices = np.arange(len(endpoints)) // 2
    endpoint_indices = [node_indices[node] for node in endpoints]
    incidence = scipy.sparse.csc_array(
        ([1, -1] * len(resistors), (resistor_indices, endpoint_indices))
    )
    branch_conductances = scipy.sparse.diags([1e6 / ohms for _, _, ohms in resistors])
    nodal = (incidence.T @ branch_conductances @ incidence).tocsc()
    driven = slice(None, input_count)
    sensed = slice(input_count, len(terminals))
    interior = slice(len(terminals), None)
    factorization = scipy.sparse.linalg.splu(nodal[interior, interior])
    voltages = factorization.solve(-nodal[interior, driven].toarray())
    return torch.from_numpy(-nodal[sensed, interior] @ voltages)


def solve_single_tile(conductances, wires):
    tiling = Tiling(*(Axis((0, size)) for size in conductances.shape))
    return solve_effective_conductances(wires, conductances[None], tiling)[0].cpu()


@given(st.integers(1, 21), st.integers(1, 21), st.tuples(*[st.floats(0.01, 300)] * 4))
def test_solver_matches_sparse_nodal_analysis(output_count, input_count, ohms):
    conductances = 1 + 99 * torch.rand(output_count, input_count)
    wires = om.WireParameter(*ohms)
    assert_near(
        solve_single_tile(conductances, wires) / solve_nodal_equations(conductances, wires), 1, 1e-5
    )


@pytest.mark.parametrize("ohms", [(20, 30, 0, 0), (1e3, 1e3, 1e4, 1e4)])
def test_solver_is_accurate_when_over_half_of_the_current_is_lost(device, ohms):
    conductances = 1 + 99 * torch.rand(70, 45)
    wires = om.WireParameter(*ohms)
    expected = solve_nodal_equations(conductances, wires)
    assert expected.sum() < 0.5 * conductances.sum().item()
    assert_near(solve_single_tile(conductances, wires) / expected, 1, 1e-5)


def test_driver_resistance_forms_a_voltage_divider():
    conductances = 100 * torch.rand(37, 5)
    expected = conductances / (1 + 200e-6 * conductances.sum(0))
    assert_near(solve_single_tile(conductances, om.WireParameter(r_driver=200)) / expected, 1, 1e-6)


@pytest.mark.skipif(not shutil.which("ngspice"), reason="needs ngspice")
def test_solver_matches_ngspice(tmp_path):
    conductances = 1 + 99 * torch.rand(6, 9)
    wires = om.WireParameter(r_row=50, r_column=80, r_driver=300, r_sense=100)
    voltages = torch.rand(9)
    lines = [
        f"R{index} {start} {end} {ohms!r}"
        for index, (start, end, ohms) in enumerate(generate_resistors(conductances, wires))
    ]
    lines += [f"VD{j} d{j} 0 {voltage!r}" for j, voltage in enumerate(voltages.tolist())]
    lines += [f"VS{i} s{i} 0 0" for i in range(6)]
    lines += [".control", "set numdgt=10", "op", *(f"print i(VS{i})" for i in range(6)), ".endc"]
    netlist = tmp_path / "array.cir"
    netlist.write_text("\n".join(["array", *lines, ".end"]))
    stdout = subprocess.run(["ngspice", "-b", netlist], capture_output=True, text=True).stdout
    currents = torch.tensor([float(text) for text in re.findall(r"i\(vs\d\) = (\S+)", stdout)])
    assert_near(solve_single_tile(conductances, wires) @ voltages / (1e6 * currents), 1, 1e-5)


@pytest.mark.parametrize("is_programmed", [False, True])
def test_wires_apply_per_tile_in_forward_and_backward(device, reference_backend, is_programmed):
    config = make_inference_config(
        make_noiseless_io(out_bound=-1),
        noise_model=make_zero_noise_model(),
        drift_compensation=None,
    )
    config.wires = om.WireParameter(500, 900)
    config.mapping.max_input_size = 4
    weights = torch.rand(3, 7) - 0.5
    x = torch.rand(2, 7, requires_grad=True)
    layer = make_linear_with_weights(weights, config).eval()
    if is_programmed:
        layer.drift_analog_weights(60.0)
    blocks = []
    for block in weights.split(4, 1):
        scale_ratio = 25 / block.abs().max().item()
        g_plus = solve_nodal_equations((scale_ratio * block).clamp(min=1e-9), config.wires)
        g_minus = solve_nodal_equations((-scale_ratio * block).clamp(min=1e-9), config.wires)
        blocks.append((g_plus - g_minus) / scale_ratio)
    expected = torch.cat(blocks, 1).to(x)
    y = layer(x)
    y.sum().backward()
    assert_near(y, x @ expected.T)
    assert_near(x.grad, expected.sum(0))


def test_write_through_data_invalidates_the_solution(device, reference_backend):
    config = make_inference_config(
        wires=om.WireParameter(500, 900), noise_model=make_zero_noise_model()
    )
    layer = make_linear_with_weights(torch.rand(3, 4), config).eval()
    x = torch.eye(4)
    for is_programmed in False, True:
        if is_programmed:
            layer.program_analog_weights()
        before = layer(x)
        layer.weight.data.neg_()
        assert_near(layer(x), -before)


@pytest.mark.parametrize(
    "fields",
    [
        {"w_noise": 0.1, "w_noise_type": om.WeightNoiseType.PCM_READ},
        {"w_read_asymmetry_dtod": 0.1, "mv_type": om.AnalogMVType.POS_NEG_SEPARATE},
        {"ir_drop": 1.0},
        {"r_series": 0.1},
    ],
)
def test_nonlinear_or_time_varying_readout_is_rejected(fields):
    config = make_inference_config(om.IOParameters(**fields), wires=om.WireParameter(1))
    with pytest.raises(om.ConfigError, match=f"constant conductances, so {next(iter(fields))}"):
        om.AnalogLinear(2, 2, rpu_config=config)


def test_oversized_tile_is_rejected():
    with pytest.raises(om.ConfigError, match="up to 2048"):
        om.AnalogTile(1, 2049, make_inference_config(wires=om.WireParameter(1)))
