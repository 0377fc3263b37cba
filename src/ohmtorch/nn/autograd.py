"""The one autograd node of an analog layer."""

from typing import Any

import torch
from torch import Tensor

from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.nn.executable import LayerExecutable
from ohmtorch.optim.sampled_gradient import make_bias_gradient, make_weight_gradient


class AnalogFunction(torch.autograd.Function):
    """Its tensor inputs are in the order of `GradientFlags`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        output_scales: Tensor | None,
        input_range: Tensor | None,
        clip_bounds: Tensor | None,
        crossbar: Crossbar,
        executable: LayerExecutable,
    ) -> Tensor:
        output, contexts, records = executable.run_forward(crossbar, x, weight, bias)
        analog_bias = bias if executable.options.plan.has_bias_column else None
        ctx.save_for_backward(x, weight, analog_bias, *records)
        ctx.call = crossbar, executable, contexts
        ctx.backward_count = 0
        return output

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("an analog layer's backward pass cannot be differentiated")
        crossbar, executable, contexts = ctx.call
        saved = ctx.saved_tensors
        ctx.backward_count += 1
        x_gradient, weight_gradient, bias_gradient, *learned_gradients = executable.run_backward(
            crossbar, contexts, ctx.backward_count, d, *saved
        )
        if isinstance(weight_gradient, list):
            plan = executable.options.plan
            batches = weight_gradient
            weight_gradient = make_weight_gradient(crossbar, plan, saved[1], batches)
            if plan.has_bias_column and bias_gradient is not None:
                bias_gradient = make_bias_gradient(crossbar, plan, saved[2], bias_gradient, batches)
        return x_gradient, weight_gradient, bias_gradient, *learned_gradients, None, None
