"""Applies an edit of `rpu_config` to the state of a built crossbar.

State that the edit affects is redrawn from the construction seed. The weights and all other state
are preserved. An edit that would add, remove or reshape device state raises `ConfigError`.
"""

from typing import NamedTuple

import torch

from ohmtorch.algorithms.arrays import StateTensor
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.ownership import READOUT_NAME
from ohmtorch.crossbar.plan import Plan
from ohmtorch.crossbar.state_transfer import (
    UserState,
    check_transfer,
    collect_user_state,
    keeps_adc_ranges,
)
from ohmtorch.errors import ConfigError
from ohmtorch.layout.tiling import Tiling


class _ParameterLayout(NamedTuple):
    """The settings that determine the shapes of a crossbar's matrix and learned parameters."""

    tiling: Tiling
    has_bias_column: bool
    has_output_scales: bool
    has_output_scale_per_row: bool
    has_clip_bounds: bool


def apply_config_edits(crossbar: Crossbar) -> Plan:
    """Give `crossbar` a new plan for its `rpu_config`, and return the previous plan."""
    old_plan = crossbar.plan
    with torch.inference_mode(False), torch.no_grad():
        new_plan = Plan(crossbar.rpu_config, crossbar.weight_layout)
        _check_edit(old_plan, new_plan)
        user_state = collect_user_state(crossbar)
        check_transfer(user_state, new_plan)
        if (
            old_plan.config.device != new_plan.config.device
            or old_plan.algorithm.is_pulsed != new_plan.algorithm.is_pulsed
        ):
            _redraw_cells(crossbar, old_plan, new_plan)
        _redraw_readouts(crossbar, old_plan, new_plan, user_state)
        _update_input_range(crossbar, old_plan, new_plan)
        crossbar.plan = new_plan
        crossbar.clear_incompatible_programmed_state()
    return old_plan


def _get_parameter_layout(plan: Plan) -> _ParameterLayout:
    mapping = plan.config.mapping
    return _ParameterLayout(
        tiling=plan.tiling,
        has_bias_column=plan.has_bias_column,
        has_output_scales=mapping.learn_out_scaling,
        has_output_scale_per_row=mapping.learn_out_scaling and mapping.out_scaling_columnwise,
        has_clip_bounds=plan.config.clip.is_learned,
    )


def _check_edit(old_plan: Plan, new_plan: Plan) -> None:
    """Raise `ConfigError` if the edit needs a rebuild of the layer."""
    if _get_parameter_layout(old_plan) != _get_parameter_layout(new_plan):
        raise _make_shape_error("mapping or clip")
    old_range = old_plan.config.pre_post.input_range
    new_range = new_plan.config.pre_post.input_range
    # A fixed range can be added, because no optimizer has to know its parameter.
    has_fixed_range = new_range.enable and not new_range.learn_input_range
    if old_range.enable != new_range.enable and not has_fixed_range:
        raise _make_shape_error("pre_post")
    if old_plan.config.runtime.data_type != new_plan.config.runtime.data_type:
        raise ConfigError(
            "runtime.data_type acts when a layer is built; cast a built one with to()"
        )
    if old_plan.uses_layer_weight != new_plan.uses_layer_weight:
        raise _make_shape_error("device or update")


def _redraw_cells(crossbar: Crossbar, old_plan: Plan, new_plan: Plan) -> None:
    """Overwrite the elements of the device state whose initial values differ between the plans."""
    old_state = old_plan.algorithm.draw_state(crossbar.get_construction_seed(old_plan))
    new_state = new_plan.algorithm.draw_state(crossbar.get_construction_seed(new_plan))
    if _describe_cell_state(old_plan, old_state) != _describe_cell_state(new_plan, new_state):
        raise _make_shape_error("device or update")
    buffers = crossbar._buffers
    weights = [array.get_persistent_weights(buffers) for array in new_plan.algorithm.arrays]
    for name, (_, new_value) in new_state.items():
        is_changed = new_value != old_state[name].value
        if is_changed.any():
            buffer = buffers[name]
            buffer.copy_(new_value.to(buffer.device).where(is_changed.to(buffer.device), buffer))
    for array, weight in zip(new_plan.algorithm.arrays, weights, strict=True):
        array.restore_weights(buffers, weight)


def _describe_cell_state(plan: Plan, state: dict[str, StateTensor]) -> object:
    """Return the shapes of the state tensors, and the cell fields of each array."""
    shapes = {name: tensor.value.shape for name, tensor in state.items()}
    return shapes, [array.fields for array in plan.algorithm.arrays]


def _redraw_readouts(
    crossbar: Crossbar, old_plan: Plan, new_plan: Plan, user_state: UserState
) -> None:
    """Replace or remove the readout buffers that the edit invalidates."""
    old_state = old_plan.draw_readouts(crossbar.get_construction_seed(old_plan))
    new_state = new_plan.draw_readouts(crossbar.get_construction_seed(new_plan))
    for name in filter(READOUT_NAME.fullmatch, list(crossbar._buffers | new_state)):
        direction = "backward" if name.startswith("backward") else "forward"
        old_io = getattr(old_plan, direction).io
        new_io = getattr(new_plan, direction).io
        is_stale_noise = name.endswith("out_noise_values") and old_io.out_noise != new_io.out_noise
        is_stale_range = name.endswith("adc_range") and not keeps_adc_ranges(user_state, new_plan)
        is_redrawn = not _are_equal(old_state.get(name), new_state.get(name))
        if is_stale_noise or is_stale_range or is_redrawn:
            crossbar.remove_buffers([name])
            if name in new_state:
                crossbar.add_buffers({name: new_state[name]})


def _update_input_range(crossbar: Crossbar, old_plan: Plan, new_plan: Plan) -> None:
    old_range = old_plan.config.pre_post.input_range
    new_range = new_plan.config.pre_post.input_range
    if old_range.enable != new_range.enable:
        crossbar.add_input_range(new_plan)
    elif crossbar.input_range is not None:
        if old_range.learn_input_range != new_range.learn_input_range:
            crossbar.input_range.requires_grad_(new_range.learn_input_range)
        if old_range.init_value != new_range.init_value:
            crossbar.input_range.fill_(new_range.init_value)


def _are_equal(first: StateTensor | None, second: StateTensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.equal(first.value, second.value)


def _make_shape_error(field_names: str) -> ConfigError:
    return ConfigError(
        f"this edit of rpu_config's {field_names} would change the shape of a built layer's state; "
        "undo it, or call replace_rpu_config"
    )
