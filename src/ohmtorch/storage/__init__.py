"""Checkpoints: `save` and `load` store a model's state and its configs in one file."""
