"""Records aihwkit 1.2.0's checkpoints and script results. In tests/: python -m compat.record"""

import importlib
import json
import warnings
from pathlib import Path

import torch

RECORDING_DIRECTORY = Path(__file__).with_name("recorded")


def train_model(model, inputs):
    from aihwkit.optim import AnalogSGD

    optimizer = AnalogSGD(model.parameters(), lr=0.1)
    for _ in range(12):
        optimizer.zero_grad()
        outputs = model(inputs + torch.randn_like(inputs))
        (outputs.sin() - 0.3).square().mean().backward()
        optimizer.step()


def record_checkpoint(name, layouts):
    """Save a trained model's state dict, weights, hidden parameters and noise-free outputs."""
    torch.manual_seed(0)
    model = layouts.make_model(name)
    train_model(model, layouts.INPUT)
    is_drifted = name.startswith("drifted")
    if is_drifted:
        model.eval().drift_analog_weights(1e5)
    tiles = list(model.analog_tiles())
    recording = {
        "state": model.state_dict(),
        "weights": [layer.get_weights() for layer in model.analog_layers()],
        "hidden": [dict(tile.get_hidden_parameters()) for tile in tiles if "torch-" not in name],
    }
    path = RECORDING_DIRECTORY / f"{name}.pt"
    torch.save(recording, path)

    # Two independent copies: the configs in `noiseless_state` are edited.
    recording = torch.load(path, weights_only=False)
    noiseless_model = layouts.make_model(name)
    noiseless_state = torch.load(path, weights_only=False)["state"]
    for value in noiseless_state.values():
        if isinstance(value, dict):
            layouts.disable_forward_noise(value["rpu_config"])
    if is_drifted:  # without `alpha`, aihwkit rejects its own checkpoint
        for noiseless_tile, tile in zip(noiseless_model.analog_tiles(), tiles, strict=True):
            noiseless_tile.alpha = tile.alpha.clone()
    noiseless_model.load_state_dict(noiseless_state)
    recording["outputs"] = noiseless_model.eval()(layouts.INPUT).detach()
    torch.save(recording, path)


def record_scripts(scripts):
    lines = []
    for name, run_script in scripts.SCRIPTS.items():
        values = [float(value) for value in run_script()]
        lines.append(f"{json.dumps(name)}: {json.dumps(values)}")
    (RECORDING_DIRECTORY / "scripts.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    import aihwkit

    assert aihwkit.__version__ == "1.2.0"
    assert aihwkit.__file__  # ohmtorch's replacement modules have no file
    warnings.simplefilter("ignore")
    layouts = importlib.import_module("compat.layouts")
    scripts = importlib.import_module("compat.scripts")
    for name in layouts.MODEL_FACTORIES:
        record_checkpoint(name, layouts)
    record_scripts(scripts)


if __name__ == "__main__":
    main()
