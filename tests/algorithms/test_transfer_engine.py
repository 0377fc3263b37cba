"""Compares whole-batch transfers with the published sample-by-sample recursions."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    DETERMINISTIC_PULSES,
    assert_near,
    make_linear_with_weights,
    make_noiseless_device,
    make_perfect_io,
    make_perfect_read_config,
)

import ohmtorch as om

FAST_DW_MIN = 2**-6
SLOW_DW_MIN = 2 * FAST_DW_MIN
GRADIENT_TRAIN_LENGTH = 2
CHOPPER_PERIOD = 3
BATCH_SIZE = 12
CELL_CLASSES = [
    om.TransferCompound,
    om.BufferedTransferCompound,
    om.ChoppedTransferCompound,
    om.DynamicTransferCompound,
]


def compute_pulsed_change(x, d, rate, dw_min, max_length, is_managed):
    """Return the weight change that `DETERMINISTIC_IMPLICIT` pulses make, before clipping."""
    x_abs_max = x.abs().max().item()
    d_abs_max = d.abs().max().item()
    required_length = rate * x_abs_max * d_abs_max / dw_min
    if not required_length:
        return 0.0
    length = max_length
    balance = 1
    if is_managed:
        length = min(math.ceil(required_length), max_length)
        balance = math.sqrt(x_abs_max / (d_abs_max * min(1, max_length / required_length)))
    gain = math.sqrt(rate / (dw_min * length))
    column_probability = (x * gain / balance).clamp(-1, 1)
    row_probability = (d * gain * balance).clamp(-1, 1)
    return -dw_min * (length * torch.outer(row_probability, column_probability)).round()


class SequentialTile:
    """A reference model of one tile with constant-step devices, which transfers columns."""

    def __init__(self, cell, shape):
        self.cell = cell
        self.is_chopped = isinstance(cell, om.ChoppedTransferCompound)
        self.is_agad = isinstance(cell, om.DynamicTransferCompound)
        array_count = len(cell.unit_cell_devices)
        self.weights = torch.zeros(array_count, *shape, dtype=torch.float64, device="cpu")
        self.buffers = torch.zeros_like(self.weights)
        self.running_mean = torch.zeros_like(self.weights[0])
        self.reference = torch.zeros_like(self.weights[0])
        self.signs = torch.ones_like(self.weights[0, 0])
        self.was_flipped = [False] * shape[1]
        self.read_counts = [0] * array_count
        self.sample_count = 0

    def apply_sample(self, x, d):
        cell = self.cell
        array_count, row_count, column_count = self.weights.shape
        change = GRADIENT_TRAIN_LENGTH * FAST_DW_MIN * torch.outer(d, x * self.signs)
        self.weights[0] = (self.weights[0] - change).clamp(-1, 1)
        self.sample_count += 1
        lines_per_event = min(cell.n_reads_per_transfer, column_count)
        for stage in range(array_count - 1):
            interval = cell.transfer_every * (row_count / lines_per_event) ** stage
            if cell.units_in_mbatch:
                period = math.ceil(interval * BATCH_SIZE)
            else:
                period = math.floor(interval + 0.5)
            if not period or self.sample_count % period:
                continue
            for _ in range(lines_per_event):
                sweep, column = divmod(self.read_counts[stage], column_count)
                self.transfer_column(stage, sweep, column)
                self.read_counts[stage] += 1

    def transfer_column(self, stage, sweep, column):
        amount = self.weights[stage][:, column].clone()
        rate = self.cell.transfer_lr
        if isinstance(self.cell, om.PulseTransferCompound):
            amount = self.filter_read(amount, stage, column)
            rate = SLOW_DW_MIN
            self.was_flipped[column] = self.is_chopped and (sweep + 1) % CHOPPER_PERIOD == 0
            if self.was_flipped[column]:
                self.signs[column] *= -1
            if self.is_agad and sweep <= CHOPPER_PERIOD:
                return
        one_hot = torch.eye(len(self.signs), device="cpu").double()[column]
        update = self.cell.transfer_update
        change = compute_pulsed_change(
            one_hot, -amount, rate, SLOW_DW_MIN, update.desired_bl, update.is_managed
        )
        self.weights[stage + 1] = (self.weights[stage + 1] + change).clamp(-1, 1)

    def filter_read(self, read, stage, column):
        """Add `read` to the column's buffer, and return the pulse counts that leave it."""
        cell = self.cell
        if self.is_agad:
            if self.was_flipped[column]:
                self.reference[:, column] = self.running_mean[:, column]
            self.running_mean[:, column] += (read - self.running_mean[:, column]) / CHOPPER_PERIOD
            read = read - self.reference[:, column]
        rate = cell.transfer_lr * (cell.gamma or 1)
        buffer = self.buffers[stage][:, column]
        buffer += rate * read * (self.signs[column] / FAST_DW_MIN if self.is_chopped else 1)
        threshold = 1 if self.is_chopped else SLOW_DW_MIN
        max_pulse_count = cell.transfer_update.desired_bl
        pulse_counts = (buffer / threshold).trunc().clamp(-max_pulse_count, max_pulse_count)
        if cell.forget_buffer:
            remainder = cell.momentum * buffer
        else:
            remainder = buffer - (1 - cell.momentum) * pulse_counts * threshold
        buffer.copy_(remainder.where(pulse_counts != 0, buffer))
        return pulse_counts

    def compute_effective_weights(self):
        gammas = self.cell.get_gammas()
        terms = [gamma * weights for gamma, weights in zip(gammas, self.weights, strict=True)]
        return terms[0] * self.signs + sum(terms[1:])


@st.composite
def draw_transfer_cell(draw):
    cell_class = draw(st.sampled_from(CELL_CLASSES))
    is_chopped = issubclass(cell_class, om.ChoppedTransferCompound)
    units_in_mbatch = draw(st.booleans())
    slow_device_count = 1 if is_chopped else draw(st.integers(1, 2))
    slow_devices = [make_noiseless_device(dw_min=SLOW_DW_MIN)] * slow_device_count
    cell = cell_class(
        unit_cell_devices=[make_noiseless_device(dw_min=FAST_DW_MIN), *slow_devices],
        gamma=draw(st.sampled_from([0, 0.5])),
        transfer_every=draw(st.sampled_from([0.125, 0.25, 1] if units_in_mbatch else [1, 2, 3])),
        units_in_mbatch=units_in_mbatch,
        n_reads_per_transfer=1 if is_chopped else draw(st.integers(1, 3)),
        transfer_columns=draw(st.booleans()),
        transfer_forward=make_perfect_io(),
        fast_lr=64.0,
        transfer_lr=0.3713,
        scale_transfer_lr=False,
    )
    cell.transfer_update.pulse_type = DETERMINISTIC_PULSES
    if cell_class is not om.TransferCompound:
        cell.momentum = draw(st.sampled_from([0, 0.3]))
        cell.forget_buffer = draw(st.booleans())
        if draw(st.booleans()):
            cell.transfer_update = om.UpdateParameters(3, pulse_type=DETERMINISTIC_PULSES)
    if is_chopped:
        cell.in_chop_prob = 1 / CHOPPER_PERIOD
        cell.in_chop_random = False
    if cell_class is om.DynamicTransferCompound:
        cell.tail_weightening = 1
    return cell


def draw_ternary_batches(size):
    return torch.randn(2, BATCH_SIZE, size).add(0.5).round().clamp(-1, 1)


def assert_tile_matches_sequential_model(tile, cell, x, d):
    """`x` and `d` are the samples that `tile` has received."""
    if not cell.transfer_columns:  # the model then simulates the transposed tile
        x, d = d, x
    model = SequentialTile(cell, (d.shape[1], x.shape[1]))
    for sample in zip(x, d, strict=True):
        model.apply_sample(*sample)

    def orient_matrix(matrix):
        return matrix if cell.transfer_columns else matrix.T

    hidden = tile.get_hidden_parameters()
    for index, expected in enumerate(model.weights):
        assert_near(hidden[f"hidden_weights_{index}"], orient_matrix(expected), 0)
    assert_near(tile.get_weights()[0], orient_matrix(model.compute_effective_weights()), 0)
    buffers = [value for name, value in hidden.items() if name.startswith("buffered")]
    for buffer, expected in zip(buffers, model.buffers, strict=False):
        assert_near(buffer, orient_matrix(expected), 1e-4)


@pytest.mark.slow_to_interpret
@given(
    draw_transfer_cell(), st.integers(1, 5), st.integers(1, 5), st.integers(0, 99), st.booleans()
)
def test_whole_batch_equals_sequential_updates(
    backend, cell, row_count, column_count, seed, is_stochastic
):
    """With values of -1, 0 and 1 and a high rate, each firing probability is 0 or 1."""
    torch.manual_seed(seed)
    pulse_type = "Stochastic" if is_stochastic else DETERMINISTIC_PULSES
    config = make_perfect_read_config(cell, desired_bl=GRADIENT_TRAIN_LENGTH, pulse_type=pulse_type)
    config.mapping.max_input_size = 3
    config.mapping.max_output_size = 3
    layer = make_linear_with_weights(torch.zeros(row_count, column_count), config)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    x = draw_ternary_batches(column_count)
    d = draw_ternary_batches(row_count)
    for inputs, errors in zip(x, d, strict=True):
        optimizer.zero_grad()
        for micro_batch in slice(0, 5), slice(5, BATCH_SIZE):
            layer(inputs[micro_batch]).backward(errors[micro_batch])
        optimizer.step()

    x = x.flatten(0, 1).cpu().double()
    d = d.flatten(0, 1).cpu().double()
    tiling = layer.analog_module.plan.tiling
    for tile in layer.analog_tiles():
        row_tile, column_tile = tile.tile_index or (0, 0)
        tile_x = x[:, tiling.columns.get_slice(column_tile)]
        tile_d = d[:, tiling.rows.get_slice(row_tile)]
        assert_tile_matches_sequential_model(tile, cell, tile_x, tile_d)
