"""In-memory training with TTv2 under Lightning, resumed from a checkpoint halfway."""

import argparse
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ohmtorch
from ohmtorch.demo import fashion_mnist


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        config = ohmtorch.build_config("ttv2", ohmtorch.SoftBoundsReferenceDevice(dw_min=0.01))
        config.mapping.max_input_size = 0  # no limit, so the layer has one tile
        self.layer = ohmtorch.AnalogLinear(784, 10, rpu_config=config)

    def forward(self, pixels):
        return self.layer(pixels.flatten(1))

    def training_step(self, batch, batch_index):
        pixels, labels = batch
        return nn.functional.cross_entropy(self(pixels), labels)

    def test_step(self, batch, batch_index):
        pixels, labels = batch
        predictions = self(pixels).argmax(1)
        self.log("accuracy", (predictions == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-directory", type=Path, default=Path("analog-lightning"))
    parser.add_argument("--epochs", type=int, default=3, help="epochs before and after resuming")
    options = parser.parse_args(arguments)
    lightning.seed_everything(0)
    train_set, test_set = fashion_mnist.load(fashion_mnist.SAMPLE)
    train_loader = DataLoader(TensorDataset(*train_set), batch_size=50)
    test_loader = DataLoader(TensorDataset(*test_set), batch_size=50)
    checkpoint_path = None
    # The second iteration builds a new model and resumes from the checkpoint of the first.
    for max_epochs in (options.epochs, 2 * options.epochs):
        trainer = lightning.Trainer(
            max_epochs=max_epochs,
            devices=1,
            default_root_dir=options.output_directory,
            logger=False,
        )
        model = Classifier()
        trainer.fit(model, train_loader, ckpt_path=checkpoint_path)
        checkpoint_path = trainer.checkpoint_callback.best_model_path
    return trainer.test(model, test_loader)[0]["accuracy"]


if __name__ == "__main__":
    main()
