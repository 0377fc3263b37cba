"""`nn.DataParallel` needs no process group."""

import pytest
import torch
from torch import nn

import ohmtorch as om


def test_replication_of_an_analog_layer_raises(device):
    layer = om.AnalogLinear(4, 2, rpu_config=om.InferenceRPUConfig())
    with pytest.raises(om.ModuleError, match=r"nn\.DataParallel"):
        if device == "cuda":
            nn.DataParallel(layer, device_ids=[0, 0])(torch.ones(2, 4))
        else:  # without a GPU, nn.DataParallel only calls the module
            layer._replicate_for_data_parallel()
