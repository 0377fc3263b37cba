"""Inputs and statistics that the scenarios share."""

import torch


def make_fixed_normal(*shape):
    """Return standard normal values that are the same in every trial and on every machine."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device="cpu")


def compute_moments(name, matrix):
    """Return the mean, the variance, and the covariances of adjacent elements along each axis."""
    matrix = matrix.detach().cpu().double()
    centered = matrix - matrix.mean()
    return {
        f"{name} mean": matrix.mean(),
        f"{name} variance": centered.square().mean(),
        f"{name} row covariance": (centered[:, 1:] * centered[:, :-1]).mean(),
        f"{name} column covariance": (centered[1:] * centered[:-1]).mean(),
    }
