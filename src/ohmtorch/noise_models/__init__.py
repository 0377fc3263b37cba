"""Programming noise and drift: conductance converters, noise models and drift compensation."""
