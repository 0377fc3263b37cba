"""How a matrix is split into tiles, and how vectors are laid out in a layer's tensors."""
