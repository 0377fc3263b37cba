"""Shadows aihwkit in the child processes of a script, so that they use ohmtorch too."""

import importlib

import ohmtorch

ohmtorch.compat.install()
importlib.import_module("aihwkit")  # replaces this module in sys.modules
