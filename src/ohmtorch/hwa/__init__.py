"""Hardware-aware training: weight modifiers, clipping and remapping."""
