"""Hypothesis strategies for layers of irregular shapes."""

import math

import torch
from hypothesis import strategies as st
from torch import nn

import ohmtorch as om


def _draw_linear(draw, has_bias, batch_size):
    """Return a linear layer and the shape of its input."""
    in_features = draw(st.integers(1, 70))
    out_features = draw(st.integers(1, 70))
    layer = nn.Linear(in_features, out_features, has_bias)
    sequence_length = draw(st.integers(1, 25))
    return layer, (batch_size, sequence_length, in_features)


def _draw_convolution(draw, spatial_rank, has_bias, batch_size):
    """Return a convolution with `spatial_rank` dimensions and the shape of its input."""
    max_size = 3 if spatial_rank < 3 else 2
    sizes = st.tuples(*[st.integers(1, max_size)] * spatial_rank)
    groups = draw(st.integers(1, 2))
    kernel_size = draw(sizes)
    dilation = draw(sizes)
    padding = draw(st.sampled_from([0, 1, "same", "valid"]))
    stride = 1 if padding == "same" else draw(sizes)
    padding_mode = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
    in_channels = groups * draw(st.integers(1, 3))
    out_channels = groups * draw(st.integers(1, 5))
    layer = getattr(nn, f"Conv{spatial_rank}d")(
        in_channels,
        out_channels,
        kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        bias=has_bias,
        padding_mode=padding_mode,
    )
    margins = draw(sizes)
    image_shape = [
        tap_count * spacing + margin
        for tap_count, spacing, margin in zip(kernel_size, dilation, margins, strict=True)
    ]
    return layer, (batch_size, in_channels, *image_shape)


@st.composite
def draw_layer_case(draw):
    """Draw a digital layer, an input for it, and (max_input_size, max_output_size) of its tiles."""
    torch.manual_seed(draw(st.integers(0, 99)))
    spatial_rank = draw(st.integers(0, 3))
    has_bias = draw(st.booleans())
    batch_size = draw(st.integers(1, 3))
    if spatial_rank == 0:
        layer, input_shape = _draw_linear(draw, has_bias, batch_size)
    else:
        layer, input_shape = _draw_convolution(draw, spatial_rank, has_bias, batch_size)
    out_size, in_size = layer.weight.flatten(1).shape
    max_input_size = math.ceil(in_size / draw(st.integers(1, 3)))
    max_output_size = math.ceil(out_size / draw(st.integers(1, 3)))
    return layer, torch.randn(input_shape), (max_input_size, max_output_size)


def convert_with_tile_limits(layer, config, limits):
    """Set `limits`, which is (max_input_size, max_output_size), on `config` and convert `layer`."""
    config.mapping.max_input_size, config.mapping.max_output_size = limits
    return om.convert_to_analog(layer, config)
