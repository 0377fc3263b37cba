"""Programming a crossbar for inference, its drift, and drift compensation."""
