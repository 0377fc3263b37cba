"""Compiles the Triton kernels of some workloads with the real compiler, without a GPU.

Usage: python triton_workloads.py CAPABILITY WORKLOAD...

Tensors stay on the CPU and launches do nothing. The output is JSON: one record for each kernel that
was loaded, and the number of calls of `triton.compile`.
"""

import contextlib
import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import ohmtorch as om
from ohmtorch.backends import get_backend
from ohmtorch.backends.gpu import runtime
from ohmtorch.backends.gpu.limits import DeviceLimits

SHARED_BYTES = 227 * 1024


def train_one_step(layer, *input_shape, momentum=0.0):
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=momentum)
    output = layer(torch.randn(input_shape, requires_grad=True))
    output.backward(torch.randn_like(output))
    optimizer.step()


def train_pulsed_linear():
    """Tiles with enough outputs for every variant of the MVM kernel, and a transfer algorithm."""
    config = om.build_config("ttv2", om.SoftBoundsReferenceDevice())
    train_one_step(om.AnalogLinear(64, 256, rpu_config=config), 4, 64)


def train_pulsed_convolution():
    """Few cells, so pulses and transfers run as chains."""
    config = om.build_config("agad", om.SoftBoundsReferenceDevice())
    train_one_step(om.AnalogConv2d(2, 3, 3, rpu_config=config), 2, 2, 6, 6)


def train_with_momentum():
    """The digital route, which writes the step with a cellwise kernel."""
    config = om.SingleRPUConfig(om.SoftBoundsDevice())
    train_one_step(om.AnalogLinear(7, 5, rpu_config=config), 4, 7, momentum=0.9)


def train_hardware_aware():
    layer = om.AnalogConv1d(2, 3, 2, rpu_config=om.StandardHWATrainingPreset())
    train_one_step(layer, 2, 2, 5)


def read_drifted_layer():
    config = om.InferenceRPUConfig(noise_model=om.PCMLikeNoiseModel())
    layer = om.AnalogLinear(7, 5, rpu_config=config).eval()
    layer.drift_analog_weights(3600.0)
    layer(torch.randn(4, 7))


def read_sliced_layer():
    config = om.InferenceRPUConfig()
    config.slicing = om.SlicingParameter(bits=8, slices=4)
    config.forward.inp_slice_bits = 4
    om.AnalogLinear(64, 256, rpu_config=config).eval()(torch.randn(4, 64))


def read_sliced_layer_without_dac():
    """With Triton 3.6, its first block requires 544 columns of tensor memory on sm_100."""
    config = om.InferenceRPUConfig()
    config.slicing = om.SlicingParameter(bits=8, slices=4)
    config.forward.inp_res = -1
    om.AnalogLinear(7, 5, rpu_config=config).eval()(torch.randn(4, 7))


def compare_tensors():
    values = torch.randn(9)
    checksum = torch.zeros(1, dtype=torch.int64)
    for view in values, values[1:]:  # aligned and unaligned
        get_backend(view).compare_bits(view, view)
        get_backend(view).update_checksum(view, checksum)


WORKLOADS = {
    workload.__name__: workload
    for workload in (
        train_pulsed_linear,
        train_pulsed_convolution,
        train_with_momentum,
        train_hardware_aware,
        read_drifted_layer,
        read_sliced_layer,
        read_sliced_layer_without_dac,
        compare_tensors,
    )
}


@contextlib.contextmanager
def mock_gpu(capability):
    """Replace the calls of CUDA's runtime and driver."""
    function = mock.Mock()
    function.prepare_launch = lambda program_count, stream, words: (list(words), lambda: None)
    limits = DeviceLimits(GPUTarget("cuda", capability, 32), SHARED_BYTES)
    with (
        mock.patch.multiple(
            runtime,
            get_device_limits=lambda device: limits,
            get_current_cuda_device=lambda: None,
            get_current_stream_address=lambda device_index: 0,
            CudaFunction=lambda binary, device_index: function,
        ),
        mock.patch("torch.cuda.device", contextlib.nullcontext),
        mock.patch("torch.cuda.is_current_stream_capturing", lambda: False),
    ):
        yield


def compile_workloads(capability, names):
    kernels = []
    load_function = runtime.Launcher._load_function

    def load_and_record(launcher, variant, binary):
        function = load_function(launcher, variant, binary)
        constant_names = variant.kernel.arg_names[-len(variant.constants) :]
        record = dict(zip(constant_names, variant.constants, strict=True)) | binary._asdict()
        kernels.append(
            record | {"cubin": len(binary.cubin), "is_aligned": variant.options.is_aligned}
        )
        return function

    with (
        mock_gpu(capability),
        mock.patch.object(runtime.Launcher, "_load_function", load_and_record),
        mock.patch("triton.compile", wraps=triton.compile) as compile_mock,
        om.use_backend("triton"),
    ):
        for name in names:
            WORKLOADS[name]()
    return {"kernels": kernels, "compile_count": compile_mock.call_count}


if __name__ == "__main__":
    print(json.dumps(compile_workloads(int(sys.argv[1]), sys.argv[2:] or WORKLOADS)))
