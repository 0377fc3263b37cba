"""The cost of a weight update, after Table 1 of Rasch et al., Nat. Commun. 15:7133 (2024)."""

from ohmtorch.algorithms.mixed_precision import MixedPrecision
from ohmtorch.algorithms.transfer.engine import Transfer
from ohmtorch.algorithms.transfer.schedule import NEVER
from ohmtorch.analysis.cost.ledger import Ledger
from ohmtorch.crossbar.plan import Plan


def count_update(ledger: Ledger, plan: Plan, sample_count: int, mean_conductance: float) -> None:
    """Add the cost of one layer's update to `ledger`, except the energy of its pulses.

    Tiles are updated in parallel. Transfers are counted at their average rate, whether or not
    one is due in this step.

    Args:
        ledger: The ledger of the layer.
        plan: The plan of the layer's crossbar.
        sample_count: The number of input vectors in the batch.
        mean_conductance: The mean conductance of a cell, in µS.
    """
    algorithm = plan.algorithm
    tile_times = []
    for row_count, column_count in plan.tiling.sizes:
        if isinstance(algorithm, MixedPrecision):
            time = _count_mixed_precision(ledger, algorithm, row_count, column_count, sample_count)
        elif algorithm.is_pulsed:
            slot_count = sample_count * plan.config.update.desired_bl
            digital_time = ledger.add_digital_operations(sample_count * (row_count + column_count))
            time = digital_time + slot_count * ledger.technology.pulse_time
        else:
            time = ledger.add_digital_operations(sample_count * 2 * row_count * column_count)
        if isinstance(algorithm, Transfer):
            time += _count_transfers(
                ledger, algorithm, row_count, column_count, sample_count, mean_conductance
            )
        tile_times.append(time)
    ledger.cost.latency["update"] += max(tile_times)


def _count_mixed_precision(
    ledger: Ledger, algorithm: MixedPrecision, row_count: int, column_count: int, sample_count: int
) -> float:
    """Add one tile's mixed-precision update, and return its time in ns.

    It takes a digital outer product for each sample, and one pulse slot for each written row.
    """
    settings = algorithm.settings
    if settings.n_rows_per_transfer < 0:
        written_row_count = row_count
    else:
        written_row_count = min(row_count, settings.n_rows_per_transfer)
    slot_count = written_row_count / settings.transfer_every
    digital_time = ledger.add_digital_operations(sample_count * (2 * column_count + 1) * row_count)
    return digital_time + slot_count * ledger.technology.pulse_time


def _count_transfers(
    ledger: Ledger,
    algorithm: Transfer,
    row_count: int,
    column_count: int,
    sample_count: int,
    mean_conductance: float,
) -> float:
    """Add one tile's transfers, and return their time in ns.

    A transfer reads one line (a column or a row) and writes it to the next array. Each digital
    state value of the line's cells takes two digital operations.
    """
    settings = algorithm.settings
    technology = ledger.technology
    line_count = column_count if settings.transfer_columns else row_count
    line_length = row_count if settings.transfer_columns else column_count
    time = 0.0
    for stage in algorithm.stages:
        period = settings.compute_period(stage.index, line_count, line_length, sample_count)
        if not stage.is_enabled or period == NEVER:
            continue
        read_count = sample_count / period * min(settings.n_reads_per_transfer, line_count)
        io = stage.reader.io
        if io.is_exact:
            read_time = technology.read_time
        else:
            read_time = ledger.add_reads(io, read_count, input_count=1, output_count=line_length)
        write_time = settings.transfer_update.desired_bl * technology.pulse_time
        cell_count = read_count * line_length
        ledger.cost.energy["array"] += technology.array_energy(cell_count * mean_conductance)
        time += read_count * (read_time + write_time)
        time += ledger.add_digital_operations(cell_count * 2 * len(settings.state))
    return time
