"""A weight's gradient as a tensor subclass that holds the samples it is the sum of.

The in-memory update needs each sample's input and error, and PyTorch needs a `.grad`. Autograd
accumulates and discards this tensor like any other, and the dense matrix is formed only if
something reads it.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ohmtorch._torch_private import (
    find_aliased_arguments,
    get_backward_id,
    get_collective_group,
    is_inside_backward,
    make_wrapper_tensor,
    no_torch_function,
    replace_instances,
)
from ohmtorch.algorithms.samples import Rate, Samples
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.plan import Plan
from ohmtorch.distributed import manual, replicas
from ohmtorch.optim.buckets import restore_after_reduction
from ohmtorch.tracing.random import is_capturing

aten = torch.ops.aten
_TENSOR_DATA: Any = Tensor.data


@dataclass(slots=True)
class _GradientState:
    """Shared by a gradient and its aliases."""

    crossbar: Crossbar
    plan: Plan
    #: The gradient is Σ factor·samples; None once it was edited in some other way.
    terms: list[tuple[Samples, Rate]] | None
    dense: Tensor | None = None
    #: The dense matrix as it was when a view of it was handed out, through which it may be edited.
    aliased_snapshot: Tensor | None = None
    #: Whether other tensors may share the memory of `dense`, which is then updated in place.
    is_aliased: bool = False
    #: Whether this is the gradient of an analog bias, which always has its `dense` value.
    is_bias: bool = False
    #: Whether `dense` is DDP's mean over all ranks, while `terms` has this rank's samples only.
    is_reduced: bool = False
    #: With an analog bias: (term count, whether it multiplied, operand) for each scaling so far.
    scalings: tuple[tuple[int, bool, Any], ...] = ()


class SampledGradient(Tensor):
    """A sum concatenates samples, a product with a scalar changes their factor, and any other
    in-place operation discards them."""

    __torch_function__ = no_torch_function
    gradient_state: _GradientState

    def terms(self) -> list[tuple[Samples, Rate]] | None:
        """Return the `(samples, factor)` terms, or None if the dense value was modified."""
        state = self.gradient_state
        if state.aliased_snapshot is None:
            return state.terms
        # Graph capture cannot read the result of the comparison, so it assumes an edit.
        if is_capturing(self.device) or not state.aliased_snapshot.allclose(
            self.dense(), 0, 0, equal_nan=True
        ):
            self.discard_terms()
        return state.terms

    def discard_terms(self) -> None:
        """Keep only the dense value."""
        self.dense()
        self.gradient_state.terms = self.gradient_state.aliased_snapshot = None

    def dense(self) -> Tensor:
        """Return the gradient as a plain tensor, which is computed once."""
        state = self.gradient_state
        if state.dense is None:
            plan = state.plan
            total = None
            for samples, factor in state.terms or ():
                product = samples.compute_outer_product(plan.tiling) * factor
                total = product if total is None else total.add_(product)
            state.dense = torch.empty_strided(
                self.shape, self.stride(), dtype=self.dtype, device=self.device
            )
            if total is None:
                state.dense.zero_()
            else:
                plan.weight_layout.copy_to_parameters(total, state.dense)
        return state.dense

    def set_reduced_value(self, mean: Tensor) -> None:
        """Make DDP's mean over the ranks the dense value. The step gathers the other samples."""
        state = self.gradient_state
        state.dense = mean
        state.aliased_snapshot = mean.clone() if state.is_aliased else None
        state.is_reduced = True

    def _scale(self, operand: Any, multiplies: bool = True) -> None:
        state = self.gradient_state
        factor = to_factor(operand if multiplies else 1 / operand, self.device)
        if state.terms is not None:
            state.terms = [(samples, old * factor) for samples, old in state.terms]
            if state.plan.has_bias_column:
                state.scalings += ((len(state.terms), multiplies, operand),)
        for matrix in filter(torch.is_tensor, (state.dense, state.aliased_snapshot)):
            matrix.mul_(factor)

    def _set_terms(self, terms: list[tuple[Samples, Rate]], dense: Any) -> None:
        """`dense` updates a matrix that cannot be dropped and formed again."""
        state = self.gradient_state
        if state.is_aliased:
            state.aliased_snapshot = dense(state.dense).clone()
        else:
            state.dense = dense(state.dense) if state.is_bias else None
        state.terms = terms
        state.is_reduced = False

    def _concatenate_terms(self, other: Any) -> list[tuple[Samples, Rate]] | None:
        if not isinstance(other, SampledGradient):
            return None
        left = self.gradient_state
        right = other.gradient_state
        if left.plan is not right.plan or left.is_bias != right.is_bias or right.scalings:
            return None
        if (left.is_reduced or right.is_reduced) and not is_inside_backward():
            return None  # no further reduction follows
        left_terms = self.terms()
        right_terms = other.terms()
        return None if left_terms is None or right_terms is None else left_terms + right_terms

    def _copy_from(self, source: Tensor) -> None:
        """DDP copies its mean into a gradient once in a backward pass; other copies are edits."""
        state = self.gradient_state
        is_mean = is_inside_backward() and replicas.expects_mean_copy(state.crossbar)
        if is_mean and not state.is_reduced and self.terms() is not None:
            self.set_reduced_value(self.dense().copy_(source))
        else:
            self.discard_terms()
            self.dense().copy_(source)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0]
        if isinstance(first, cls):
            if op is aten.detach.default or op is aten.alias.default:
                return _make_gradient(first, first.gradient_state)
            if op is aten.zero_.default:
                first._set_terms([], Tensor.zero_)
                first.gradient_state.scalings = ()
                return first
            adds = op in (aten.add.Tensor, aten.add_.Tensor) and not kwargs
            if adds and (terms := first._concatenate_terms(args[1])) is not None:
                if op is aten.add.Tensor:
                    dense = (
                        first.dense() + args[1].dense() if first.gradient_state.is_bias else None
                    )
                    return _make_gradient(first, _derive_state(first.gradient_state, terms, dense))
                first._set_terms(terms, lambda dense: dense.add_(args[1].dense()))
                return first
            if op in _SCALINGS and not kwargs and _is_factor(args[1], _SCALINGS[op]):
                first._scale(args[1], _SCALINGS[op])
                return first
            if op is aten.copy_.default:
                first._copy_from(args[1])
                return first
        if op in _FOR_EACH:
            for gradient in first:
                _FOR_EACH[op](gradient, *args[1:])
            return None
        if op is aten._foreach_copy_.default and is_inside_backward():  # DDP's batched_grad_copy
            for destination, source in zip(first, args[1], strict=True):
                destination.copy_(source)
            return None
        if op is aten._amp_foreach_non_finite_check_and_unscale_.default:
            op([g.dense().clone() if isinstance(g, cls) else g for g in first], *args[1:])
            for gradient in first:
                if isinstance(gradient, cls):
                    gradient._scale(args[2])
            return None
        return cls._dispatch_on_dense(op, args, kwargs)

    @classmethod
    def _dispatch_on_dense(cls, op: Any, args: Any, kwargs: Any) -> Any:
        def get_operand(gradient: SampledGradient) -> Tensor:
            # These operators write or alias their operands, or may, with no mark in their schema.
            if op.namespace == "c10d":
                gradient.discard_terms()  # an asynchronous collective writes after it returns
                if op.overloadpacket.__name__.startswith("allreduce"):
                    manual.record_all_reduce(
                        gradient.gradient_state.crossbar, get_collective_group(args)
                    )
            elif op.namespace != "aten" or op.overloadpacket in _UNMARKED_VIEWS:
                return gradient._get_aliased_dense()
            return gradient.dense()

        dense_args, dense_kwargs = replace_instances(cls, get_operand, (args, kwargs))
        result = op(*dense_args, **dense_kwargs)
        for gradient, written in find_aliased_arguments(op, args, kwargs):
            if isinstance(gradient, cls):
                if written:
                    gradient.discard_terms()
                    result = gradient if result is gradient.gradient_state.dense else result
                else:
                    gradient._get_aliased_dense()
        return result

    def _get_aliased_dense(self) -> Tensor:
        self.gradient_state.is_aliased = True
        if self.gradient_state.aliased_snapshot is None and self.gradient_state.terms is not None:
            self.gradient_state.aliased_snapshot = self.dense().clone()
        return self.dense()

    # These access the storage without going through the dispatcher.

    @property
    def data(self) -> Tensor:
        return _TENSOR_DATA.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        """As for any tensor, earlier aliases keep the old value."""
        _TENSOR_DATA.__set__(self, make_wrapper_tensor(SampledGradient, value))
        if isinstance(value, SampledGradient):
            self.gradient_state = value.gradient_state
        else:
            self.gradient_state = _derive_state(self.gradient_state, None, value.data)
            self.gradient_state.is_aliased = True

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._get_aliased_dense().untyped_storage()

    def data_ptr(self) -> int:
        return self._get_aliased_dense().data_ptr()

    def __dlpack__(self, **options: Any) -> Any:
        return self._get_aliased_dense().__dlpack__(**options)

    def apply_(self, callable: Any) -> Tensor:
        self._get_aliased_dense().apply_(callable)
        return self

    def map_(self, other: Tensor, callable: Any) -> Tensor:
        self._get_aliased_dense().map_(other.clone(), callable)
        return self

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self.dense())

    def __format__(self, spec: str) -> str:
        return format(self.dense(), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.dense(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().__reduce_ex__(protocol)

    def numpy(self, *, force: bool = False) -> Any:
        return self._get_aliased_dense().numpy(force=force)

    def tolist(self) -> Any:
        return self.dense().tolist()


def make_weight_gradient(
    crossbar: Crossbar, plan: Plan, weight: Tensor, batches: list[Samples]
) -> SampledGradient:
    """Return the gradient of these samples, and count them for the digital route."""
    host_state = crossbar.host_state
    backward_id = get_backward_id()
    if backward_id != host_state.counted_backward_id and (
        not weight.is_leaf or weight.grad is None
    ):
        host_state.samples_in_gradient = 0
    host_state.counted_backward_id = backward_id
    terms: list[tuple[Samples, Rate]] = []
    for samples in batches:
        host_state.samples_in_gradient += samples.x.vector_count
        terms.append((samples, 1.0))
    if replicas.synchronizers_by_wrapper:
        restore_after_reduction(crossbar, weight)
    return _make_gradient(weight, _GradientState(crossbar, plan, terms))


def make_bias_gradient(
    crossbar: Crossbar, plan: Plan, bias: Tensor, dense: Tensor, batches: list[Samples]
) -> SampledGradient:
    """Wrap the `dense` gradient of an analog bias, so that a step can tell if it was edited."""
    terms: list[tuple[Samples, Rate]] = [(samples, 1.0) for samples in batches]
    if replicas.synchronizers_by_wrapper:
        restore_after_reduction(crossbar, bias)
    return _make_gradient(
        bias, _GradientState(crossbar, plan, terms, dense.to(bias.dtype), is_bias=True)
    )


def _derive_state(
    source: _GradientState, terms: list[tuple[Samples, Rate]] | None, dense: Tensor | None
) -> _GradientState:
    """Return the state of another gradient of the same parameter."""
    return _GradientState(
        source.crossbar, source.plan, terms, dense, is_bias=source.is_bias, scalings=source.scalings
    )


def _make_gradient(template: Tensor, state: _GradientState) -> SampledGradient:
    gradient = make_wrapper_tensor(SampledGradient, template)
    gradient.gradient_state = state
    return gradient


def clear_dense_gradient(gradient: Any) -> Any:
    """A CUDA graph has written new samples, so the matrix of the old ones is stale."""
    if (
        isinstance(gradient, SampledGradient)
        and (state := gradient.gradient_state).terms is not None
    ):
        state.aliased_snapshot = None
        state.is_aliased = False
        if not (state.is_bias or state.is_reduced):  # the graph has written those values too
            state.dense = None
    return gradient


def to_factor(scalar: Any, device: torch.device) -> Rate:
    return scalar.reshape(()).to(device) if isinstance(scalar, Tensor) else float(scalar)


def _is_factor(operand: Any, multiplies: bool) -> bool:
    """Whether a product or quotient with this operand scales all elements alike."""
    return operand.numel() == 1 if isinstance(operand, Tensor) else multiplies or operand != 0


#: In-place products (True) and quotients (False).
_SCALINGS = {
    **dict.fromkeys([aten.mul_.Tensor, aten.mul_.Scalar], True),
    **dict.fromkeys([aten.div_.Tensor, aten.div_.Scalar], False),
}
_FOR_EACH: dict[Any, Any] = {
    **dict.fromkeys([aten._foreach_mul_.Tensor, aten._foreach_mul_.Scalar], Tensor.mul_),
    **dict.fromkeys([aten._foreach_div_.Tensor, aten._foreach_div_.Scalar], Tensor.div_),
    aten._foreach_zero_.default: Tensor.zero_,
}
_UNMARKED_VIEWS = {aten.set_, aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}
