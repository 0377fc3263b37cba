"""The scripts in examples/, mostly at reduced sizes."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import ohmtorch as om
from ohmtorch.demo.fashion_mnist import SAMPLE, Images, load

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"


def load_example(script_name, attribute="main"):
    """Execute an example without its `__main__` block, and return one of its globals."""
    return runpy.run_path(str(EXAMPLES_DIRECTORY / f"{script_name}.py"))[attribute]


def test_residual_learning_has_a_lower_error_than_pulsed_sgd():
    errors = load_example("residual_learning")()
    assert errors["Residual Learning v2"] < 0.7 * errors["pulsed SGD"]


def parse_verdicts(output):
    return dict(re.findall(r"^(.+): (reproduced|MISSED)$", output, re.MULTILINE))


def test_short_rasch_run_orders_the_algorithms_by_offset_sensitivity():
    errors = load_example("rasch_2024")(["--samples=4000", "--seeds=1"])
    assert errors["sgd"][0.0] == pytest.approx(17, abs=4)
    for algorithm in "ttv2", "c-ttv2", "agad":
        assert errors[algorithm][0.0] == pytest.approx(8, abs=2), algorithm
    assert errors["ttv2"][0.5] > 25
    assert errors["c-ttv2"][0.5] == pytest.approx(11.5, abs=2)
    assert errors["agad"][0.5] == pytest.approx(errors["agad"][0.0], rel=0.2)


@pytest.mark.thorough
def test_full_rasch_run_gives_the_documented_errors_and_verdicts(capsys):
    errors = load_example("rasch_2024")(["--seeds=1"])
    assert errors == {
        "sgd": pytest.approx({0.0: 17.2}, rel=0.2),
        "ttv2": pytest.approx({0.0: 5.7, 0.1: 6.8, 0.5: 65.7}, rel=0.2),
        "c-ttv2": pytest.approx({0.0: 5.9, 0.1: 6.2, 0.5: 11.1}, rel=0.2),
        "agad": pytest.approx({0.0: 8.7, 0.1: 8.8, 0.5: 8.3}, rel=0.2),
    }
    assert parse_verdicts(capsys.readouterr().out) == {
        "SGD is over 25 %": "MISSED",
        "TTv2 is about 5 % without an offset": "reproduced",
        "TTv2 is about 9 % at 0.1": "MISSED",
        "c-TTv2 holds up to 0.5": "MISSED",
        "AGAD is independent of the offset": "reproduced",
    }


@pytest.mark.thorough
def test_summed_loss_and_a_read_per_sample_reproduce_the_sgd_and_cttv2_claims(capsys):
    run_example = load_example("rasch_2024")
    run_example(["--algorithms", "sgd", "--seeds=1", "--samples=4000", "--loss-reduction=sum"])
    run_example(["--algorithms", "c-ttv2", "--seeds=1", "--transfer-every=1"])
    assert parse_verdicts(capsys.readouterr().out) == {
        "SGD is over 25 %": "reproduced",
        "c-TTv2 holds up to 0.5": "reproduced",
    }


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::ohmtorch.OhmtorchWarning")
def test_tiki_taka_closes_most_of_the_gap_between_pulsed_and_digital_sgd(capsys):
    errors = load_example("gokmen_haensch_2020")(["--epochs=4"])
    assert errors["digital"] < 30
    assert errors["sgd"] > errors["digital"] + 25
    assert errors["tiki-taka"] < errors["digital"] + 10
    # Tiki-Taka has not converged after 4 of the default 30 epochs.
    assert parse_verdicts(capsys.readouterr().out) == {
        "SGD is at least 10 points behind digital": "reproduced",
        "Tiki-Taka is within 1 point of digital": "MISSED",
    }


def test_hugging_face_trainer_learns_and_its_saved_model_loads(tmp_path):
    accuracies = load_example("huggingface_trainer")(
        [f"--output-directory={tmp_path}", "--steps=100"]
    )
    assert min(accuracies.values()) > 0.9


def test_lightning_learns_and_resumes(tmp_path):
    accuracy = load_example("lightning_trainer")([f"--output-directory={tmp_path}", "--epochs=1"])
    assert accuracy > 0.5


def test_fine_tuning_lowers_the_perplexity_of_a_programmed_language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    windows = torch.arange(8).repeat(6, 1)
    compare_models = load_example("distilgpt2_drift", "compare_models")
    with om.use_backend("torch"):
        table = compare_models(model.eval(), windows, windows, step_count=20, chip_count=1)
    # Each model has four rows, of which the first is one second after programming.
    published_perplexity, *fine_tuned_perplexities = table["mean"][::4]
    assert len(fine_tuned_perplexities) == 2
    assert max(fine_tuned_perplexities) < published_perplexity


def test_image_classifier_stays_above_chance_level_during_drift():
    train_set, test_set = load(SAMPLE)
    train_set = Images(train_set.pixels[:600], train_set.labels[:600])
    test_set = Images(test_set.pixels[:200], test_set.labels[:200])
    model = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(147, 64), nn.Linear(64, 10))
    compare_models = load_example("fashion_mnist_drift", "compare_models")
    with om.use_backend("torch"):
        table = compare_models(model, train_set, test_set, chip_count=1)
    assert len(table["mean"]) == 8
    assert min(table["mean"]) > 30


def test_more_adc_bits_increase_accuracy_and_energy(tmp_path, reference_backend):
    options = "--adc-bits 2 7 --tiles 256 --slices 1 --epochs 1 --chips 1 --plot"
    coarse, fine = load_example("design_space")([*options.split(), str(tmp_path / "front.png")])
    assert (coarse.design.adc_bits, fine.design.adc_bits) == (2, 7)
    assert fine.accuracy > 60
    assert fine.accuracy > coarse.accuracy + 20
    assert fine.energy > 1.2 * coarse.energy


def test_pareto_front_drops_dominated_designs():
    result_class = load_example("design_space", "Result")
    points = [(3, 90), (1, 40), (2, 45), (1, 50), (4, 90)]
    results = [
        result_class(design=None, energy=energy, accuracy=accuracy) for energy, accuracy in points
    ]
    front = load_example("design_space", "find_pareto_front")(results)
    assert [(result.energy, result.accuracy) for result in front] == [(1, 50), (3, 90)]


@pytest.mark.thorough
def test_a_narrow_resnet_learns_with_agad():
    assert load_example("resnet18_agad")(["--width=4", "--epochs=2", "--batch=32"]) > 50
