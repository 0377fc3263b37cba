"""Benchmarks. Run each as a module from the repository root; docs/performance.md has the commands.

A script that measures one package of ohmtorch is in the directory of the same name. Scripts that
import `aihwkit` measure aihwkit under `python -m`, and ohmtorch under `ohmtorch run -m`.
"""
