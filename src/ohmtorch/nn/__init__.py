"""Analog layers, and the conversion between digital and analog models."""
