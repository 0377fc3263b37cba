"""Tools that analyse a model or a device: calibration, sweeps, summaries, cost and fitting."""
