"""The broad benchmark suite. Its cases use aihwkit's import paths, so they run on both packages.

A case is a function of a `BenchmarkContext` that returns a dict of measurements, with "ms" first.
"""
