"""Trying the machine's devices without Ray, MLflow or a store: `python -m arena.doctor`."""
