"""Training and sweeps over the ranks of `torch.distributed`."""
