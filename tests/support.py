"""Builders and assertions that the tests share."""

import torch

import ohmtorch as om

#: Device fields for bounds of ±1, without device-to-device variation or cycle-to-cycle noise.
NOISELESS_DEVICE_FIELDS = {
    "w_min": -1.0,
    "w_max": 1.0,
    "w_min_dtod": 0.0,
    "w_max_dtod": 0.0,
    "dw_min_dtod": 0.0,
    "dw_min_std": 0.0,
    "up_down_dtod": 0.0,
}
#: The pulse type whose pulse counts are deterministic.
DETERMINISTIC_PULSES = om.PulseType.DETERMINISTIC_IMPLICIT

#: The weight matrix, the input and the output gradient of the readout's reference values.
REFERENCE_WEIGHTS = [[0.5, -0.25, 0.75, 0.1], [-0.6, 0.4, 0.2, -0.9]]
REFERENCE_INPUT = [0.3, -0.8, 0.55, 2.0]
REFERENCE_OUTPUT_GRADIENT = [1.0, -2.0]


def make_noiseless_device(cls=om.ConstantStepDevice, **fields):
    """Build a device with bounds of ±1, no device-to-device variation and no noise."""
    variations = {name: 0.0 for name in vars(cls()) if name.endswith("_dtod")}
    return cls(**(variations | NOISELESS_DEVICE_FIELDS | fields))


def make_perfect_io():
    """Build `IOParameters` that compute the exact product."""
    return om.IOParameters(is_perfect=True)


def make_noiseless_io(cls=om.IOParameters, **fields):
    """Build a readout that has bounds, but no noise, rounding or management."""
    defaults = {
        "out_noise": 0.0,
        "inp_res": -1,
        "out_res": -1,
        "noise_management": om.NoiseManagementType.NONE,
        "bound_management": om.BoundManagementType.NONE,
    }
    return cls(**(defaults | fields))


def make_perfect_read_config(device=None, **update):
    """Build a config with perfect reads. `update` holds fields of `UpdateParameters`."""
    return om.RPUConfig(
        device=device or om.IdealDevice(),
        forward=make_perfect_io(),
        backward=make_perfect_io(),
        update=om.UpdateParameters(**update),
    )


def make_single_slot_config(device, **update):
    """Build a config with perfect reads and pulse trains of one slot."""
    return make_perfect_read_config(device, desired_bl=1, **update)


def make_inference_config(forward=None, **fields):
    """Build an inference config, by default with a perfect forward read."""
    return om.InferenceRPUConfig(forward=forward or make_perfect_io(), **fields)


def make_zero_noise_model(**fields):
    """Build a noise model without programming noise, read noise or drift."""
    return om.PCMLikeNoiseModel(prog_noise_scale=0, read_noise_scale=0, drift_scale=0, **fields)


def to_float_tensor(values):
    return torch.as_tensor(values, dtype=torch.float32)


def make_tile_with_weights(weights, config, rate=None):
    """Build a standalone tile that holds `weights`, with the learning rate `rate` if not None."""
    weights = to_float_tensor(weights)
    out_size, in_size = weights.shape
    tile = om.AnalogTile(out_size, in_size, config)
    tile.set_weights(weights)
    if rate is not None:
        tile.set_learning_rate(rate)
    return tile


def make_linear_with_weights(weights, config, bias=None):
    """Build an `AnalogLinear` that holds `weights`, and `bias` if not None."""
    weights = to_float_tensor(weights)
    out_features, in_features = weights.shape
    layer = om.AnalogLinear(in_features, out_features, bias=bias is not None, rpu_config=config)
    layer.set_weights(weights, bias)
    return layer


def get_weight_matrix(layer):
    """Return the weight matrix of a layer or a tile, without the bias."""
    return layer.get_weights()[0]


def apply_pulses(tile, count):
    """Apply `abs(count)` pulses to every cell, upward if `count` is positive.

    The tile must have trains of one slot. The learning rate is set so high that every line fires.
    """
    tile.set_learning_rate(100.0)
    inputs = torch.ones(abs(count), tile.in_size)
    output_gradients = torch.ones(abs(count), tile.out_size)
    tile.update(inputs, -output_gradients if count > 0 else output_gradients)


def run_optimizer_step(model, optimizer, x, loss=torch.sum):
    """Run one optimizer step that minimizes `loss(model(x))`."""
    optimizer.zero_grad()
    loss(model(x)).backward()
    optimizer.step()


def assert_near(actual, expected, tolerance=1e-5):
    """Assert equality within an absolute tolerance. `expected` is reshaped or broadcast to fit."""
    actual = torch.as_tensor(actual).detach().cpu().double()
    expected = torch.as_tensor(expected).detach().cpu().double()
    if expected.numel() == actual.numel():
        expected = expected.reshape(actual.shape)
    torch.testing.assert_close(actual, expected.expand_as(actual), atol=tolerance, rtol=0)


def assert_mean(samples, expected):
    """Assert the mean of independent samples along dimension 0, within 4.5 standard errors."""
    samples = samples.detach().cpu().double()
    sample_mean = samples.mean(0)
    standard_error = samples.std(0) / len(samples) ** 0.5
    deviation = (sample_mean - torch.as_tensor(expected).cpu()).abs()
    message = f"the sample mean is {sample_mean} ± {standard_error}, expected {expected}"
    assert (deviation <= 4.5 * standard_error + 1e-7).all(), message


def assert_moments(samples, mean, std):
    """Assert the mean and the standard deviation of independent samples along dimension 0."""
    mean = torch.as_tensor(mean, dtype=torch.float64).cpu()
    std = torch.as_tensor(std, dtype=torch.float64).cpu()
    assert_mean(samples, mean)
    standardized = (samples.detach().cpu() - mean) / std
    assert_mean(standardized**2, 1.0)
