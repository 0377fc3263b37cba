"""The `ohmtorch demo` command and its Fashion-MNIST loader."""

import gzip
import re
import shutil

import pytest
import torch

from ohmtorch.cli import main
from ohmtorch.demo import fashion_mnist


def test_demo_ranks_ttv2_between_digital_and_pulsed_sgd(tmp_path, capsys):
    plot_path = tmp_path / "curves.png"
    main(["demo", "--epochs", "3", "--plot", str(plot_path)])
    percentages = re.findall(r"([\d.]+)%", capsys.readouterr().out)
    digital_accuracy, pulsed_accuracy, ttv2_accuracy = map(float, percentages)
    assert digital_accuracy > ttv2_accuracy > pulsed_accuracy + 10
    assert plot_path.read_bytes().startswith(b"\x89PNG")


def test_load_accepts_decompressed_and_renamed_files_in_a_subdirectory(tmp_path):
    raw_directory = tmp_path / "FashionMNIST" / "raw"
    raw_directory.mkdir(parents=True)
    for path in fashion_mnist.SAMPLE.glob("*.gz"):
        file_name = path.stem.replace("-idx", ".idx").upper()
        (raw_directory / file_name).write_bytes(gzip.decompress(path.read_bytes()))
    expected = fashion_mnist.load(fashion_mnist.SAMPLE)
    torch.testing.assert_close(fashion_mnist.load(tmp_path), expected)


def delete_file(path):
    path.unlink()


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:50])


def replace_with_html(path):
    path.write_bytes(gzip.compress(b"<html>Not found</html>"))


def replace_with_training_labels(path):
    shutil.copy(path.with_name("train-labels-idx1-ubyte.gz"), path)


@pytest.mark.parametrize(
    "corrupt_file, expected_message",
    [
        (delete_file, "found no t10k-labels"),
        (truncate_file, "damaged"),
        (replace_with_html, "idx file"),
        (replace_with_training_labels, "1000 labels"),
    ],
)
def test_invalid_data_file_exits_with_its_cause(tmp_path, corrupt_file, expected_message):
    shutil.copytree(fashion_mnist.SAMPLE, tmp_path, dirs_exist_ok=True)
    corrupt_file(tmp_path / "t10k-labels-idx1-ubyte.gz")
    with pytest.raises(SystemExit, match=expected_message):
        main(["demo", "--data", str(tmp_path)])


@pytest.mark.parametrize("option", ["--epochs=0", "--plot=missing/a.png", "--plot=a.docx"])
def test_invalid_option_is_rejected_before_training(option):
    option_name = option.split("=")[0]
    with pytest.raises(SystemExit, match=option_name):
        main(["demo", option])
