"""Hardware-aware training of a small BERT with Hugging Face's Trainer, and `save_pretrained`.

The task is to classify whether a sequence contains the token 1.
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import ohmtorch

TEST_SEQUENCE_COUNT = 500


def convert_model(model):
    """Return an analog copy that trains with weight noise. The embeddings stay digital."""
    config = ohmtorch.InferenceRPUConfig()
    config.mapping.weight_scaling_omega = 1.0
    config.modifier.type = ohmtorch.WeightModifierType.ADD_NORMAL
    config.modifier.std_dev = 0.02
    return ohmtorch.convert_to_analog(model, config, exclude_modules=["bert.embeddings"])


@torch.no_grad()
def measure_accuracy(model, tokens, labels):
    model.eval()
    predictions = model(tokens.to(model.device)).logits.argmax(1).cpu()
    return (predictions == labels).float().mean().item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output-directory", type=Path, default=Path("analog-bert"))
    parser.add_argument("--steps", type=int, default=150)
    options = parser.parse_args(arguments)
    output_directory = options.output_directory

    torch.manual_seed(0)
    tokens = torch.randint(1, 8, (2000, 4))
    labels = (tokens == 1).any(1).long()
    test_tokens = tokens[:TEST_SEQUENCE_COUNT]
    test_labels = labels[:TEST_SEQUENCE_COUNT]
    train_dataset = [
        {"input_ids": tokens[index], "labels": labels[index]}
        for index in range(TEST_SEQUENCE_COUNT, len(tokens))
    ]

    bert_config = BertConfig(
        vocab_size=8,
        num_hidden_layers=1,
        hidden_size=32,
        intermediate_size=32,
        num_attention_heads=2,
    )
    model = convert_model(BertForSequenceClassification(bert_config))
    training_arguments = TrainingArguments(
        output_directory / "checkpoints",
        max_steps=options.steps,
        learning_rate=3e-3,
        per_device_train_batch_size=32,
        dataloader_pin_memory=False,
        report_to="none",
    )
    Trainer(model, training_arguments, train_dataset=train_dataset).train()
    model.save_pretrained(output_directory)

    # `from_pretrained` returns the digital model. The state dict restores the analog state:
    # scales, input ranges and, if the model was programmed, its conductances.
    loaded_model = convert_model(BertForSequenceClassification.from_pretrained(output_directory))
    loaded_model.load_state_dict(load_file(output_directory / "model.safetensors"))
    accuracies = {"trained": measure_accuracy(model, test_tokens, test_labels)}
    loaded_model.eval().drift_analog_weights(86400.0)
    accuracies["loaded, after a day"] = measure_accuracy(loaded_model, test_tokens, test_labels)
    for name, accuracy in accuracies.items():
        print(f"{name}: {accuracy:.1%}")
    return accuracies


if __name__ == "__main__":
    main()
