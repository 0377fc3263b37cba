"""Recurrent layers and cells whose weight matrices are analog. The gates stay digital."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ohmtorch.errors import ShapeError
from ohmtorch.nn.projections import MultiProjectionModule, ParameterNames

#: (hidden,) for an RNN or a GRU, and (hidden, cell) for an LSTM.
type State = tuple[Tensor, ...]


def compute_next_state(mode: str, input_gates: Tensor, hidden_gates: Tensor, state: State) -> State:
    """Return the state after one time step.

    Args:
        mode: "LSTM", "GRU", "RNN_TANH" or "RNN_RELU".
        input_gates: The projection of the input, with the gates in PyTorch's order.
        hidden_gates: The projection of the hidden state, in the same order.
        state: The state before the step.
    """
    if mode == "GRU":
        hidden = state[0]
        candidate_start = 2 * hidden.shape[-1]
        gates = input_gates[..., :candidate_start] + hidden_gates[..., :candidate_start]
        reset_gate, update_gate = gates.sigmoid().chunk(2, -1)
        candidate = torch.tanh(
            input_gates[..., candidate_start:] + reset_gate * hidden_gates[..., candidate_start:]
        )
        return (candidate + update_gate * (hidden - candidate),)
    gates = input_gates + hidden_gates
    if mode == "LSTM":
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, -1)
        cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * cell.tanh(), cell
    return (gates.relu() if mode == "RNN_RELU" else gates.tanh(),)


def _make_initial_state(
    hx: Tensor | Sequence[Tensor] | None, expected_shapes: list[tuple[int, ...]], x: Tensor
) -> State:
    """Return `hx` as a validated tuple, or for None, zeros with the dtype and device of `x`."""
    if hx is None:
        return tuple(x.new_zeros(shape) for shape in expected_shapes)
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    shapes = [tuple(tensor.shape) for tensor in state]
    if shapes != expected_shapes:
        raise ShapeError(f"expected a hidden state of shapes {expected_shapes}, got {shapes}")
    return state


def _describe_projections(names: Sequence[str]) -> dict[str, ParameterNames]:
    return {name: ParameterNames(f"weight_{name}", f"bias_{name}") for name in names}


def _get_name_suffix(layer_index: int, is_reverse: bool) -> str:
    """Return the suffix of PyTorch's parameter names for one layer and direction."""
    return f"_l{layer_index}_reverse" if is_reverse else f"_l{layer_index}"


def _get_directions(is_bidirectional: bool) -> tuple[bool, ...]:
    """Return `is_reverse` for each direction, in PyTorch's order."""
    return (False, True) if is_bidirectional else (False,)


class _RecurrentCell(MultiProjectionModule):
    """The forward pass of `nn.RNNCell`, `nn.LSTMCell` and `nn.GRUCell`."""

    def describe_projections(self) -> dict[str, ParameterNames]:
        return _describe_projections(("ih", "hh"))

    def forward(self: Any, input: Tensor, hx: Tensor | State | None = None) -> Any:
        """Return the next hidden state, or for an LSTM the pair (hidden, cell)."""
        self.share_parameters()
        mode = getattr(self, "mode", None) or f"RNN_{self.nonlinearity.upper()}"
        shape = (*input.shape[:-1], self.hidden_size)
        state = _make_initial_state(hx, [shape, shape] if mode == "LSTM" else [shape], input)
        input_gates = self.apply_projection("ih", input)
        hidden_gates = self.apply_projection("hh", state[0])
        state = compute_next_state(mode, input_gates, hidden_gates, state)
        return state if mode == "LSTM" else state[0]


class _RecurrentStack(MultiProjectionModule):
    """The forward pass of `nn.RNN`, `nn.LSTM` and `nn.GRU`.

    Each layer projects the inputs of all time steps in one call, and its hidden state once per
    step. Internally all sequences have the packed layout: one row per sample and time step,
    ordered by time step, with `batch_sizes[t]` rows for step t.
    """

    mode: str
    num_layers: int
    hidden_size: int
    proj_size: int
    bidirectional: bool
    batch_first: bool
    dropout: float

    def describe_projections(self) -> dict[str, ParameterNames]:
        kinds = ("ih", "hh", "hr") if self.proj_size else ("ih", "hh")
        directions = _get_directions(self.bidirectional)
        names = [
            kind + _get_name_suffix(layer_index, is_reverse)
            for layer_index, is_reverse, kind in itertools.product(
                range(self.num_layers), directions, kinds
            )
        ]
        return _describe_projections(names)

    def flatten_parameters(self) -> None:
        """Do nothing, because cuDNN is not used."""

    def forward(self, input: Any, hx: Tensor | State | None = None) -> Any:
        """Return the output and the final state for a tensor or a `PackedSequence`."""
        self.share_parameters()
        output: Tensor | PackedSequence
        if isinstance(input, PackedSequence):
            output, state = self._run_packed(input, hx)
        else:
            output, state = self._run_padded(input, hx)
        return output, state if self.mode == "LSTM" else state[0]

    def _get_state_shapes(self, batch_shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        state_count = self.num_layers * len(_get_directions(self.bidirectional))
        shapes = [(state_count, *batch_shape, self.proj_size or self.hidden_size)]
        if self.mode == "LSTM":
            shapes.append((state_count, *batch_shape, self.hidden_size))
        return shapes

    def _run_packed(
        self, sequences: PackedSequence, hx: Tensor | State | None
    ) -> tuple[PackedSequence, State]:
        batch_sizes = sequences.batch_sizes.tolist()
        state = _make_initial_state(hx, self._get_state_shapes((batch_sizes[0],)), sequences.data)
        if sequences.sorted_indices is not None:
            state = tuple(tensor[:, sequences.sorted_indices] for tensor in state)
        output, state = self._run_layers(sequences.data, batch_sizes, state)
        if sequences.sorted_indices is not None:
            state = tuple(tensor[:, sequences.unsorted_indices] for tensor in state)
        return sequences._replace(data=output), state

    def _run_padded(self, sequences: Tensor, hx: Tensor | State | None) -> tuple[Tensor, State]:
        is_batched = sequences.dim() == 3
        is_batch_first = is_batched and self.batch_first
        time_dim = 1 if is_batch_first else 0
        if sequences.dim() not in (2, 3) or sequences.shape[time_dim] == 0:
            raise ShapeError(
                "expected a 2-D or 3-D input with at least one time step, "
                f"got shape {tuple(sequences.shape)}"
            )
        if is_batch_first:
            sequences = sequences.transpose(0, 1)
        step_count = len(sequences)
        batch_size = sequences.shape[1] if is_batched else 1
        x = sequences.flatten(0, -2)
        state = _make_initial_state(hx, self._get_state_shapes(tuple(sequences.shape[1:-1])), x)
        if not is_batched:
            state = tuple(tensor[:, None] for tensor in state)
        output, state = self._run_layers(x, [batch_size] * step_count, state)
        if not is_batched:
            return output, tuple(tensor[:, 0] for tensor in state)
        output = torch.unflatten(output, 0, (step_count, batch_size))
        return output.transpose(0, 1) if is_batch_first else output, state

    def _run_layers(self, x: Tensor, batch_sizes: list[int], state: State) -> tuple[Tensor, State]:
        """Return the last layer's packed output, and the final states of all layers, stacked."""
        directions = _get_directions(self.bidirectional)
        final_states: list[State] = []
        for layer_index in range(self.num_layers):
            x = nn.functional.dropout(x, self.dropout, self.training and layer_index > 0)
            first_index = layer_index * len(directions)
            initial_states = [
                tuple(tensor[first_index + offset] for tensor in state)
                for offset in range(len(directions))
            ]
            outputs = []
            for is_reverse, initial_state in zip(directions, initial_states, strict=True):
                output, final_state = self._run_direction(
                    layer_index, is_reverse, x, batch_sizes, initial_state
                )
                outputs.append(output)
                final_states.append(final_state)
            x = torch.cat(outputs, 1)
        return x, tuple(map(torch.stack, zip(*final_states, strict=True)))

    def _run_direction(
        self, layer_index: int, is_reverse: bool, x: Tensor, batch_sizes: list[int], state: State
    ) -> tuple[Tensor, State]:
        """Return the packed output and the final state of one layer in one direction.

        A sequence that has ended, or in the reverse direction has not begun, keeps its state.
        """
        suffix = _get_name_suffix(layer_index, is_reverse)
        steps = list(self.apply_projection("ih" + suffix, x).split(batch_sizes))
        if is_reverse:
            steps.reverse()
        outputs = []
        for input_gates in steps:
            active_count = len(input_gates)
            is_full_batch = active_count == len(state[0])
            active_state = state
            if not is_full_batch:
                active_state = tuple(tensor[:active_count] for tensor in state)
            hidden_gates = self.apply_projection("hh" + suffix, active_state[0])
            next_state = compute_next_state(self.mode, input_gates, hidden_gates, active_state)
            if self.proj_size:
                hidden, cell = next_state
                next_state = (self.apply_projection("hr" + suffix, hidden), cell)
            outputs.append(next_state[0])
            if not is_full_batch:
                next_state = tuple(
                    torch.cat([updated, previous[active_count:]])
                    for updated, previous in zip(next_state, state, strict=True)
                )
            state = next_state
        if is_reverse:
            outputs.reverse()
        return torch.cat(outputs), state


class ConvertedRNN(_RecurrentStack, nn.RNN):
    """`nn.RNN` after conversion."""


class ConvertedLSTM(_RecurrentStack, nn.LSTM):
    """`nn.LSTM` after conversion."""


class ConvertedGRU(_RecurrentStack, nn.GRU):
    """`nn.GRU` after conversion."""


class ConvertedRNNCell(_RecurrentCell, nn.RNNCell):
    """`nn.RNNCell` after conversion."""


class ConvertedLSTMCell(_RecurrentCell, nn.LSTMCell):
    """`nn.LSTMCell` after conversion."""

    mode = "LSTM"


class ConvertedGRUCell(_RecurrentCell, nn.GRUCell):
    """`nn.GRUCell` after conversion."""

    mode = "GRU"
