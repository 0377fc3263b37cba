"""A custom transfer rule, Residual Learning v2 (arXiv:2502.06309), compiled for CPU and GPU."""

import torch

import ohmtorch
from ohmtorch.vocabulary import sign, where


class ResidualLearningV2(ohmtorch.PulseTransferCompound):
    """Low-pass filters the reads of the fast array, and transfers the result in single pulses.

    The weight is C + gamma·A, with A the fast array and C the slow array. Each read of A updates
    the digital filter H ← (1 − beta)·H + beta·A. If |H| reaches the step size of C, then C gets
    one pulse and that step is subtracted from H.

    Attributes:
        beta: Coefficient of the newest read in the filter. Unit: none. Default: 0.01.
        gamma: Contribution of the fast array to the weight. Unit: none. Default: 0.1.
        units_in_mbatch: Whether `transfer_every` counts batches instead of samples. Unit: none.
            Default: False.
    """

    beta: float = 0.01
    gamma = 0.1
    units_in_mbatch = False
    state = ("filtered",)

    def transfer(self, read, state, visit):
        filtered = (1 - self.beta) * state.filtered + self.beta * read
        pulses = where(abs(filtered) >= visit.slow_granularity, sign(filtered), 0.0)
        state.filtered = filtered - pulses * visit.slow_granularity
        return pulses


def main():
    torch.manual_seed(0)
    device = ohmtorch.SoftBoundsReferenceDevice(
        dw_min=0.02, w_min=-1, w_max=1, w_min_dtod=0.1, w_max_dtod=0.1
    )
    devices = {
        "pulsed SGD": device,
        "Residual Learning v2": ResidualLearningV2(unit_cell_devices=[device] * 2),
    }
    target = 0.3 * torch.randn(20, 20)
    errors = {}
    for name, layer_device in devices.items():
        config = ohmtorch.RPUConfig(layer_device)
        layer = ohmtorch.AnalogLinear(20, 20, bias=False, rpu_config=config)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
        for inputs in torch.randn(2000, 10, 20):
            optimizer.zero_grad()
            noisy_residual = layer(inputs) - inputs @ target.T + 0.5 * torch.randn_like(inputs)
            noisy_residual.square().mean().backward()
            optimizer.step()
        errors[name] = (layer.weight - target).square().mean().sqrt().item()
        print(f"{name}: RMS weight error {errors[name]:.1%}")
    return errors


if __name__ == "__main__":
    main()
