"""Preserves a gradient's samples under DDP's `gradient_as_bucket_view`.

In that mode DDP replaces `.grad` by a view of a bucket. The sampled gradient is saved before that,
and restored after the reduction with the view as its dense value.
"""

from typing import Any

from torch import Tensor

from ohmtorch._torch_private import is_inside_autograd_node, queue_backward_callback
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.distributed import modes, replicas


def restore_after_reduction(crossbar: Crossbar, parameter: Tensor) -> None:
    """Schedule the restoration of `parameter.grad` for the end of the backward pass.

    Call this during the backward pass, before the gradient of `parameter` is accumulated. It has
    no effect unless DDP averages that gradient in bucket views.
    """
    wrapper = replicas.get_averaging_wrapper(crossbar)
    if wrapper is None or not modes.uses_bucket_views(wrapper) or not parameter.is_leaf:
        return
    saved_gradients: list[Any] = []
    # The last hook runs after the user's edits, and before DDP reads the gradient.
    hook_handle = parameter.register_post_accumulate_grad_hook(
        lambda _: saved_gradients.append(parameter.grad)
    )

    def restore_gradient() -> None:
        hook_handle.remove()
        # A reentrant backward pass may end before DDP has reduced anything.
        if not saved_gradients or is_inside_autograd_node():
            return
        gradient = saved_gradients[-1]
        bucket_view = parameter.grad
        if type(bucket_view) is Tensor and hasattr(gradient, "set_reduced_value"):
            gradient.terms()  # Detects edits through views before the dense value is replaced.
            gradient.set_reduced_value(bucket_view)
            parameter.grad = gradient

    # DDP queues its callback later in this pass. A callback queued by a callback runs after it.
    queue_backward_callback(lambda: queue_backward_callback(restore_gradient))
