"""Moves learned, calibrated and measured state onto a crossbar with other hardware."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import StateTensor
from ohmtorch.crossbar.config import InputRangeParameter
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.ownership import (
    INITIAL_CLIP_BOUNDS,
    MEASURED_FAULTS,
    Owner,
    Resampling,
    get_declaration,
    get_optional_granularity,
    select_owned,
)
from ohmtorch.crossbar.plan import Plan
from ohmtorch.errors import ConfigError
from ohmtorch.layout.tiling import Axis, Granularity, Tiling


class UserState(NamedTuple):
    """The tensors of a crossbar that belong to `Owner.USER`, except untrained initial values."""

    tensors: dict[str, Tensor]
    #: The plan that they come from. A state dict has none, so its tiling is inferred from shapes.
    plan: Plan | None


def collect_user_state(crossbar: Crossbar) -> UserState:
    """Return the user state of a crossbar."""
    tensors = dict(itertools.chain(crossbar.named_buffers(), crossbar.named_parameters()))
    range_settings = crossbar.plan.config.pre_post.input_range
    is_calibrated = range_settings.calibration_info is not None
    selected = _select_user_tensors(tensors, None if is_calibrated else range_settings.init_value)
    bounds = selected.get("clip_bounds")
    if bounds is not None and tensors[INITIAL_CLIP_BOUNDS].equal(bounds.float()):
        del selected["clip_bounds"]
    return UserState(selected, crossbar.plan)


def collect_saved_user_state(saved: Mapping[str, Tensor]) -> UserState:
    """Return the user state among a crossbar's entries of a state dict."""
    return UserState(_select_user_tensors(saved, InputRangeParameter.init_value), plan=None)


def _select_user_tensors(
    tensors: Mapping[str, Tensor], initial_range: float | None
) -> dict[str, Tensor]:
    """Omit output scales that are all 1, and input ranges that still equal `initial_range`."""
    names = select_owned(tensors, Owner.USER)
    selected = {name: tensors[name].detach() for name in names if not tensors[name].is_meta}
    if "input_range" in selected and initial_range is not None:
        batch_counts = selected.get("input_range_update_idx", torch.zeros(()))
        if not batch_counts.any() and (selected["input_range"] == initial_range).all():
            del selected["input_range"]
    if "input_range" not in selected:
        selected.pop("input_range_update_idx", None)
    if "out_scaling_alpha" in selected and (selected["out_scaling_alpha"] == 1).all():
        del selected["out_scaling_alpha"]
    return selected


def find_transfer_errors(state: UserState, plan: Plan) -> dict[str, str]:
    """Return, by tensor name, why `plan` cannot hold a tensor that would change its results.

    An exact forward product has no DAC and no ADC, so it needs none of the ranges.
    """
    config = plan.config
    if config.forward.is_exact:
        return {}
    errors = {}
    range_settings = config.pre_post.input_range
    is_range_unset = not (range_settings.enable or range_settings.is_assigned("enable"))
    if "input_range" in state.tensors and is_range_unset:
        errors["input_range"] = (
            "the config has no input range; set pre_post.input_range.enable to True to keep the "
            "ranges, or to False to discard them"
        )
    if MEASURED_FAULTS in state.tensors and not config.noise_model:
        errors[MEASURED_FAULTS] = "the config has no noise_model; call set_faults(None) first"
    adc_names = [name for name in state.tensors if name.endswith("adc_range")]
    if adc_names and plan.forward.may_clip and not _has_same_passes(state, plan):
        errors[adc_names[0]] = (
            "they were calibrated for another slicing, inp_slice_bits or inp_analog_sum; start "
            "from convert_to_digital(model), and calibrate again"
        )
    return errors


def check_transfer(state: UserState, plan: Plan) -> None:
    """Raise `ConfigError` if `plan` cannot hold the state."""
    for name, reason in find_transfer_errors(state, plan).items():
        description = get_declaration(name).description
        raise ConfigError(f"the layer's {description} cannot be carried over: {reason}")


def _has_same_passes(state: UserState, plan: Plan) -> bool:
    """Return whether the ADCs of `plan` convert the same sums as those of `state`."""
    if state.plan is None:
        adc_names = {name for name in state.tensors if name.endswith("adc_range")}
        return adc_names == {prefix + "adc_range" for prefix in plan.forward.prefixes}
    return _describe_adc_passes(state.plan) == _describe_adc_passes(plan)


def _describe_adc_passes(plan: Plan) -> object:
    """Return the settings that determine which sums reach an ADC."""
    io = plan.config.forward
    return plan.config.slicing, io.inp_slice_bits, io.inp_analog_sum


def resample_output_scales(state: UserState, plan: Plan) -> Tensor | None:
    """Return the output scales in the shape of `plan`, or None if that would change them."""
    scales = state.tensors["out_scaling_alpha"]
    mapping = plan.config.mapping
    if not mapping.learn_out_scaling:
        return None
    if state.plan is not None and state.plan.has_bias_column != plan.has_bias_column:
        return None  # The scales multiply an analog bias, but not a digital one.
    granularity = Granularity.ROW if mapping.out_scaling_columnwise else Granularity.ALL_ROWS
    max_scales = resample_values(scales, state.plan, granularity, plan, Resampling.MAXIMUM)
    min_scales = -resample_values(-scales, state.plan, granularity, plan, Resampling.MAXIMUM)
    return max_scales if max_scales.equal(min_scales) else None


def _folds_output_scales(state: UserState, plan: Plan) -> bool:
    """Return whether `plan` cannot hold the output scales, so that they multiply the weights."""
    return "out_scaling_alpha" in state.tensors and resample_output_scales(state, plan) is None


def _folds_clip_bounds(state: UserState, plan: Plan) -> bool:
    """Return whether `plan` cannot hold the clip bounds, so that they clamp the weights."""
    return "clip_bounds" in state.tensors and not plan.config.clip.is_learned


def changes_weights(state: UserState, plan: Plan) -> bool:
    """Return whether `plan` can keep the layer's function only with other weights."""
    return _folds_output_scales(state, plan) or _folds_clip_bounds(state, plan)


def fold_into_matrix(state: UserState, matrix_plan: Plan, matrix: Tensor, plan: Plan) -> Tensor:
    """Return `matrix` with the clip bounds and output scales that `plan` cannot hold applied.

    Args:
        state: The state to transfer.
        matrix_plan: The plan that `matrix` is laid out for, which may give it a bias column.
        matrix: The weights.
        plan: The plan that receives the state.
    """

    def expand_to_cells(name: str) -> Tensor:
        values = state.tensors[name].to(matrix).T
        rows, columns = _infer_axes(values, state.plan, matrix_plan)
        return columns.expand_tiles(rows.expand_tiles(values, 0), 1)

    if _folds_clip_bounds(state, plan):
        bounds = expand_to_cells("clip_bounds").clamp(min=0)
        matrix = matrix.clamp(-bounds, bounds)
    if _folds_output_scales(state, plan):
        matrix = matrix * expand_to_cells("out_scaling_alpha")
    return matrix


@torch.no_grad()
def restore_user_state(state: UserState, crossbar: Crossbar) -> None:
    """Write the tensors that `crossbar` can hold.

    `find_transfer_errors` and `fold_into_matrix` handle the others.
    """
    plan = crossbar.plan
    for name, values in state.tensors.items():
        resampling = get_declaration(name).resampling
        if resampling is Resampling.EXACT:
            scales = resample_output_scales(state, plan)
            if scales is not None:
                crossbar.get_parameter(name).copy_(scales)
        elif name == MEASURED_FAULTS:
            if plan.config.noise_model and values.shape == plan.tiling.shape:
                faults = values.to(torch.int64, copy=True)
                crossbar.add_buffers({name: StateTensor(Granularity.CELL, faults)})
        elif resampling is Resampling.QUADRATURE:
            if keeps_adc_ranges(state, plan):
                ranges = resample_values(
                    values.float(), state.plan, Granularity.TILE, plan, resampling
                )
                crossbar.add_buffers({name: StateTensor(Granularity.TILE, ranges.clone())})
        elif resampling and (target := getattr(crossbar, name, None)) is not None:
            granularity = get_optional_granularity(name) or crossbar.granularities[name]
            if name == "clip_bounds":
                values = _scale_clip_bounds(state, plan)
            target.copy_(resample_values(values, state.plan, granularity, plan, resampling))
    crossbar.host_state.range_batch_count = 0


def keeps_adc_ranges(state: UserState, plan: Plan) -> bool:
    """Return whether calibrated ADC ranges apply to `plan`. A new `out_bound` replaces them."""
    old_bound = (state.plan or plan).config.forward.out_bound
    return old_bound == plan.config.forward.out_bound and _has_same_passes(state, plan)


def _scale_clip_bounds(state: UserState, plan: Plan) -> Tensor:
    """Return the clip bounds, times any output scales that were folded into the weights."""
    bounds = state.tensors["clip_bounds"]
    if not _folds_output_scales(state, plan):
        return bounds
    scales = state.tensors["out_scaling_alpha"].abs()
    rows, _ = _infer_axes(scales.T, state.plan, plan)
    return bounds * rows.expand_tiles(scales, 1)


def resample_values(
    values: Tensor,
    source: Plan | None,
    granularity: Granularity,
    target: Plan,
    resampling: Resampling,
) -> Tensor:
    """Return per-tile or per-row `values` of the `source` tiling for the `target` tiling.

    Args:
        values: Laid out as `granularity`, except that `ROW` and `ALL_ROWS` are interchangeable.
        source: The plan of `values`, or None to infer the tiling from their shape.
        granularity: The granularity of the result.
        target: The plan of the result.
        resampling: How the values of overlapped column tiles merge. Rows merge by their maximum.
    """
    row_values = values if granularity is Granularity.TILE else values.T
    old_rows, old_columns = _infer_axes(row_values, source, target)
    tiling = target.tiling
    row_values = old_rows.expand_tiles(row_values, 0)
    if granularity is not Granularity.ROW:
        row_values = tiling.rows.amax(row_values, 0)
    blocks = [row_values[:, overlap] for overlap in _find_overlaps(old_columns, tiling)]
    if resampling is Resampling.QUADRATURE:
        merged = [block.square().sum(1).sqrt() for block in blocks]
    else:
        merged = [block.amax(1) for block in blocks]
    return torch.stack(merged, 1 if granularity is Granularity.TILE else 0)


def _find_overlaps(old_columns: Axis, tiling: Tiling) -> list[list[int]]:
    """For each column tile, return the indices of the old tiles that share a column with it."""
    old_spans = list(itertools.pairwise(old_columns.edges))
    return [
        [
            index
            for index, (old_start, old_stop) in enumerate(old_spans)
            if old_start < stop and start < old_stop
        ]
        for start, stop in itertools.pairwise(tiling.columns.edges)
    ]


def _infer_axes(row_values: Tensor, source: Plan | None, target: Plan) -> tuple[Axis, Axis]:
    """Return the axes that have one tile for each row and for each column of `row_values`."""
    layout = target.weight_layout
    row_count, column_count = row_values.shape
    if source is not None and source.tiling.rows.tile_count == row_count:
        rows = source.tiling.rows
    else:
        groups = layout.groups
        rows = Axis.split_into_parts(layout.rows // groups, row_count // groups, 1, groups)
    if source is not None:
        edges = source.tiling.columns.edges
    else:
        edges = Axis.split_into_parts(layout.columns, column_count, layout.column_alignment).edges
    # Either side may have a bias column, which belongs to the last tile.
    return rows, Axis((*edges[:-1], target.tiling.columns.size))
