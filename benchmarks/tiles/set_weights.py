"""Seconds to write a layer's weights: as one matrix, through the model, and in a loop over tiles.

The first two are linear in the weight count. So is the loop, except under "inference, scaled",
where each operation adds checksums of the whole weight.

python -m benchmarks.tiles.set_weights
"""

import timeit

import ohmtorch

TILE_SIZE = 128


def make_configs():
    scaled_config = ohmtorch.InferenceRPUConfig()
    scaled_config.mapping.weight_scaling_omega = 1.0
    return {
        "inference": ohmtorch.InferenceRPUConfig(),
        "inference, scaled": scaled_config,
        "pulsed": ohmtorch.SingleRPUConfig(),
    }


def time_call(function):
    return min(timeit.repeat(function, number=1, repeat=3))


def time_weight_writes(config, layer_size):
    """Return the seconds of `set_weights` on the layer, on the model, and on each tile in turn."""
    config.mapping.max_input_size = TILE_SIZE
    config.mapping.max_output_size = TILE_SIZE
    layer = ohmtorch.AnalogLinear(layer_size, layer_size, rpu_config=config)
    model = ohmtorch.AnalogSequential(layer)
    tile_weights = model.get_weights()
    weight, bias = layer.get_weights()

    def write_each_tile():
        for name, tile in model.named_analog_tiles():
            tile.set_weights(*tile_weights[name])

    return {
        "layer": time_call(lambda: layer.set_weights(weight, bias)),
        "model": time_call(lambda: model.set_weights(tile_weights)),
        "tile loop": time_call(write_each_tile),
    }


def main():
    for config_name, config in make_configs().items():
        for size in (1024, 2048, 4096):
            timings = time_weight_writes(config, size)
            columns = ", ".join(f"{name} {seconds:.3f} s" for name, seconds in timings.items())
            print(f"{config_name}, {size} × {size}: {columns}")


if __name__ == "__main__":
    main()
