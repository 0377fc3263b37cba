"""distilgpt2's perplexity on PCM over a year, before and after hardware-aware fine-tuning.

Fine-tuning also adapts the model to the text, so a digital fine-tuning of the same length serves
as the control. The text is the language reference that comes with Python, or the file in --text.
"""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import ohmtorch

MODEL_NAME = "distilbert/distilgpt2"
WINDOW_LENGTH = 128  # tokens
BATCH_SIZE = 4
TEST_WINDOW_COUNT = 16
MIN_TOKEN_COUNT = 2 * TEST_WINDOW_COUNT * WINDOW_LENGTH
DRIFT_TIMES = [1, 3600, 86400, 31_536_000]  # a second, an hour, a day and a year


def build_inference_config():
    config = ohmtorch.InferenceRPUConfig()
    config.mapping = ohmtorch.MappingParameter(
        weight_scaling_omega=1.0, weight_scaling_columnwise=True, max_output_size=0
    )
    config.modifier.type = ohmtorch.WeightModifierType.ADD_NORMAL_PER_CHANNEL
    config.modifier.std_dev = 0.04
    config.remap.type = ohmtorch.WeightRemapType.CHANNELWISE_SYMMETRIC
    return config


def convert_blocks(model):
    """Return a copy with analog blocks. The embeddings and the tied output layer stay digital."""
    digital_modules = ["transformer.wte", "transformer.wpe", "lm_head"]
    return ohmtorch.convert_to_analog(
        model, build_inference_config(), exclude_modules=digital_modules
    )


def fine_tune_blocks(model, windows, step_count):
    """Train the transformer blocks in place, and return the model in evaluation mode."""
    torch.manual_seed(0)
    blocks = model.transformer.h
    optimizer = torch.optim.AdamW(blocks.parameters(), lr=2e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(
        optimizer, start_factor=1.0, end_factor=0.1, total_iters=step_count
    )
    model.requires_grad_(False)
    blocks.requires_grad_(True)
    model.train()
    for indices in tqdm(torch.randint(len(windows), (step_count, BATCH_SIZE)), "fine-tuning"):
        optimizer.zero_grad()
        model(windows[indices], labels=windows[indices]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    return model.eval()


def compare_models(model, train_windows, test_windows, step_count, chip_count):
    """Return the table of perplexity over time for each way to prepare the model."""

    @torch.no_grad()
    def measure_perplexity(model):
        batches = test_windows.split(BATCH_SIZE)
        losses = [model(batch, labels=batch).loss * len(batch) for batch in batches]
        return (sum(losses) / len(test_windows)).exp()

    control_model = fine_tune_blocks(copy.deepcopy(model), train_windows, step_count)
    print(
        f"digital: {measure_perplexity(model):.1f} as published, "
        f"{measure_perplexity(control_model):.1f} fine-tuned"
    )
    models = {
        "as published": convert_blocks(model),
        "fine-tuned digitally": convert_blocks(control_model),
        "fine-tuned hardware-aware": fine_tune_blocks(
            convert_blocks(model), train_windows, step_count
        ),
    }
    return ohmtorch.sweep(models, measure_perplexity, DRIFT_TIMES, chips=chip_count)


def load_text(path):
    """Return the file's text, or Python's language reference, with whitespace collapsed."""
    unique_topics = dict.fromkeys(topics.values())
    text = path.read_text("utf-8") if path else " ".join(unique_topics)
    return " ".join(text.split())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--steps", type=int, default=100, help="fine-tuning steps")
    parser.add_argument("--chips", type=int, default=3, help="programming runs per model")
    options = parser.parse_args()
    text = load_text(options.text)
    tokens = AutoTokenizer.from_pretrained(MODEL_NAME)(text, verbose=False).input_ids
    if len(tokens) < MIN_TOKEN_COUNT:
        parser.error(f"the text has {len(tokens)} tokens, but needs at least {MIN_TOKEN_COUNT}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    windows = torch.tensor(tokens, device=device).unfold(0, WINDOW_LENGTH, WINDOW_LENGTH)
    table = compare_models(
        AutoModelForCausalLM.from_pretrained(MODEL_NAME).to(device),
        train_windows=windows[:-TEST_WINDOW_COUNT],
        test_windows=windows[-TEST_WINDOW_COUNT:],
        step_count=options.steps,
        chip_count=options.chips,
    )
    print(table)
    table.to_csv("distilgpt2_drift.csv")
    table.plot("distilgpt2_drift.png")


if __name__ == "__main__":
    main()
