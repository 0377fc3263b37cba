"""Energy, latency and area from counted events."""
