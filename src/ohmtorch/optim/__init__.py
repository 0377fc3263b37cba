"""The integration of crossbars with autograd and `torch.optim`."""
