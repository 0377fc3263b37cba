"""aihwkit's recurrent networks. The submodules have aihwkit's names, so its checkpoints load."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ohmtorch.compat.tile_classes import check_tile_class
from ohmtorch.crossbar.config import InferenceRPUConfig, RPUConfig
from ohmtorch.errors import ShapeError
from ohmtorch.nn.conversion import convert_to_digital
from ohmtorch.nn.linear import AnalogLinear
from ohmtorch.nn.model import AnalogLayerBase
from ohmtorch.nn.recurrent import compute_next_state

__all__ = [
    "AnalogBidirRNNLayer",
    "AnalogGRUCell",
    "AnalogLSTMCell",
    "AnalogLSTMCellCombinedWeight",
    "AnalogRNN",
    "AnalogRNNLayer",
    "AnalogReverseRNNLayer",
    "AnalogVanillaRNNCell",
    "LSTMState",
]


class LSTMState(NamedTuple):
    """The hidden state `hx` and the cell state `cx`, each of shape (batch, hidden_size)."""

    hx: Tensor
    cx: Tensor


type CellState = Tensor | LSTMState
#: A bidirectional layer has a list with the state of each direction.
type LayerState = CellState | list[CellState]


class _AnalogCell(AnalogLayerBase, nn.Module):
    """One time step of a recurrent network, with one `AnalogLinear` per weight matrix.

    Args:
        input_size: The number of input features.
        hidden_size: The number of hidden features.
        bias: Whether the linear layers have a bias.
        rpu_config: Their config; by default an `InferenceRPUConfig`.
        tile_module_class: None or one of aihwkit's tile classes. It has no effect.
    """

    #: As in `torch.nn.RNNBase`.
    mode: str
    gate_count: int
    weight_ih: AnalogLinear
    weight_hh: AnalogLinear

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool,
        rpu_config: RPUConfig | None = None,
        tile_module_class: type | None = None,
    ) -> None:
        super().__init__()
        check_tile_class("tile_module_class", tile_module_class)
        self.input_size = input_size
        self.hidden_size = hidden_size
        for name, in_features in self._get_input_sizes().items():
            config = rpu_config or InferenceRPUConfig()
            layer = AnalogLinear(in_features, self.gate_count * hidden_size, bias, config)
            self.add_module(name, layer)

    def _get_input_sizes(self) -> dict[str, int]:
        """Return the number of inputs of each linear layer, by the layer's name."""
        return {"weight_ih": self.input_size, "weight_hh": self.hidden_size}

    def get_zero_state(self, batch_size: int) -> CellState:
        """Return the initial state, with the parameters' dtype and device."""
        hidden_state = next(self.parameters()).new_zeros(batch_size, self.hidden_size)
        if self.mode == "LSTM":
            return LSTMState(hidden_state, torch.zeros_like(hidden_state))
        return hidden_state

    def forward(self, input_: Tensor, state: CellState) -> tuple[Tensor, CellState]:
        """Return the output and the next state for an input of shape (batch, input_size)."""
        return self._advance_state(self.weight_ih(input_), state)

    def _advance_state(self, projected_input: Tensor, state: Any) -> tuple[Tensor, CellState]:
        """The part of `forward` that follows `weight_ih`."""
        is_lstm = self.mode == "LSTM"
        state_tensors = tuple(state) if is_lstm else (state,)
        projected_hidden = self.weight_hh(state_tensors[0])
        next_state = compute_next_state(self.mode, projected_input, projected_hidden, state_tensors)
        output = next_state[0]
        return output, LSTMState(*next_state) if is_lstm else output


class AnalogVanillaRNNCell(_AnalogCell):
    """An Elman cell with a tanh activation."""

    mode = "RNN_TANH"
    gate_count = 1


class AnalogGRUCell(_AnalogCell):
    """A gated recurrent unit."""

    mode = "GRU"
    gate_count = 3


class AnalogLSTMCell(_AnalogCell):
    """A long short-term memory cell, whose state is an `LSTMState`."""

    mode = "LSTM"
    gate_count = 4


class AnalogLSTMCellCombinedWeight(AnalogLSTMCell):
    """An LSTM cell with one crossbar for the concatenation of the input and the hidden state."""

    weight: AnalogLinear

    def _get_input_sizes(self) -> dict[str, int]:
        return {"weight": self.input_size + self.hidden_size}

    def forward(self, input_: Tensor, state: CellState) -> tuple[Tensor, CellState]:
        gates = self.weight(torch.cat([input_, state[0]], -1))
        next_state = LSTMState(
            *compute_next_state(self.mode, gates, gates.new_zeros(()), tuple(state))
        )
        return next_state.hx, next_state


class AnalogRNNLayer(AnalogLayerBase, nn.Module):
    """Applies the cell `cell(*cell_args)` to each time step of a sequence."""

    is_reversed = False

    def __init__(self, cell: type, *cell_args: object) -> None:
        super().__init__()
        self.cell = cell(*cell_args)

    def get_zero_state(self, batch_size: int) -> CellState:
        """Return the cell's initial state."""
        return self.cell.get_zero_state(batch_size)

    def forward(self, input_: Tensor, state: CellState) -> tuple[Tensor, CellState]:
        """Return the outputs and the final state for an input of shape (time, batch, features)."""
        cell = self.cell
        run_step = cell
        has_hooks = cell._forward_hooks or cell._forward_pre_hooks
        if type(cell).forward is _AnalogCell.forward and not has_hooks:
            input_ = cell.weight_ih(input_)  # one analog product for all time steps
            run_step = cell._advance_state
        step_inputs = list(input_.unbind())
        if self.is_reversed:
            step_inputs.reverse()
        outputs = []
        for step_input in step_inputs:
            output, state = run_step(step_input, state)
            outputs.append(output)
        if self.is_reversed:
            outputs.reverse()
        return torch.stack(outputs), state


class AnalogReverseRNNLayer(AnalogRNNLayer):
    """Runs from the last time step to the first. The outputs keep the order of the inputs."""

    is_reversed = True


class AnalogBidirRNNLayer(AnalogLayerBase, nn.Module):
    """A forward and a reverse layer, whose output features are concatenated."""

    def __init__(self, cell: type, *cell_args: object) -> None:
        super().__init__()
        self.directions: Any = nn.ModuleList(
            [AnalogRNNLayer(cell, *cell_args), AnalogReverseRNNLayer(cell, *cell_args)]
        )

    def get_zero_state(self, batch_size: int) -> list[CellState]:
        """Return the initial state of each direction."""
        return [direction.get_zero_state(batch_size) for direction in self.directions]

    def forward(
        self, input_: Tensor, states: Sequence[CellState]
    ) -> tuple[Tensor, list[CellState]]:
        """Return the outputs and the final state of each direction."""
        outputs = []
        final_states = []
        for direction, state in zip(self.directions, states, strict=True):
            output, final_state = direction(input_, state)
            outputs.append(output)
            final_states.append(final_state)
        return torch.cat(outputs, -1), final_states


class AnalogRNN(AnalogLayerBase, nn.Module):
    """A stack of recurrent layers.

    Args:
        cell: The cell class, such as `AnalogLSTMCell`.
        input_size: The number of input features.
        hidden_size: The number of hidden features per direction.
        bias: Whether the cells' linear layers have a bias.
        rpu_config: Their config. With None they are digital, as in aihwkit.
        tile_module_class: None or one of aihwkit's tile classes. It has no effect.
        xavier: See `reset_parameters`.
        num_layers: The number of layers.
        bidir: Whether each layer is bidirectional.
        dropout: The dropout probability between layers.
    """

    def __init__(
        self,
        cell: type,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        rpu_config: RPUConfig | None = None,
        tile_module_class: type | None = None,
        xavier: bool = False,
        num_layers: int = 1,
        bidir: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        layer_class = AnalogBidirRNNLayer if bidir else AnalogRNNLayer
        output_size = 2 * hidden_size if bidir else hidden_size
        input_sizes = [input_size] + [output_size] * (num_layers - 1)
        self.rnn: Any = nn.Module()
        self.rnn.layers = nn.ModuleList(
            layer_class(cell, size, hidden_size, bias, rpu_config, tile_module_class)
            for size in input_sizes
        )
        self.rnn.dropout_layer = nn.Dropout(dropout)
        self.reset_parameters(xavier)
        if rpu_config is None:
            convert_to_digital(self, inplace=True)

    def init_layers(
        self,
        weight_init_fn: Callable[[Tensor], object],
        bias_init_fn: Callable[[Tensor], object] | None = None,
    ) -> None:
        """Call these in-place initializers on the weight and the bias of each linear layer."""
        for module in self.modules():
            if isinstance(module, nn.Linear):
                weight_init_fn(module.weight.data)
                if module.bias is not None and bias_init_fn is not None:
                    bias_init_fn(module.bias.data)

    def reset_parameters(self, xavier: bool = False) -> None:
        """Draw all parameters uniformly within ±1/sqrt(hidden_size), or use Xavier's scheme."""
        if xavier:
            self.init_layers(nn.init.xavier_uniform_, nn.init.zeros_)
            return
        bound = self.hidden_size**-0.5

        def fill_uniform(parameter: Tensor) -> None:
            parameter.uniform_(-bound, bound)

        self.init_layers(fill_uniform, fill_uniform)

    def get_zero_state(self, batch_size: int) -> list[LayerState]:
        """Return the initial state of each layer."""
        return [layer.get_zero_state(batch_size) for layer in self.rnn.layers]

    def forward(
        self, input: Tensor, states: Sequence[LayerState] | None = None
    ) -> tuple[Tensor, list[LayerState]]:
        """Run the network on a sequence.

        Args:
            input: A tensor of shape (time, batch, input_size).
            states: The initial state of each layer; by default zeros.

        Returns:
            The last layer's output at each time step, and the final state of each layer.

        Raises:
            ShapeError: If `input` is not three-dimensional, or has no time step.
        """
        if input.dim() != 3 or len(input) == 0:
            raise ShapeError(f"expected (time, batch, features), got {tuple(input.shape)}")
        if states is None:
            states = self.get_zero_state(input.shape[1])
        features = input
        final_states = []
        for layer_index, (layer, state) in enumerate(zip(self.rnn.layers, states, strict=True)):
            if layer_index > 0:
                features = self.rnn.dropout_layer(features)
            features, final_state = layer(features, state)
            final_states.append(final_state)
        return features, final_states
