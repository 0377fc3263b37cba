"""The base of all configuration classes: validation, field dependencies and JSON."""
