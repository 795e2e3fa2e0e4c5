"""This package shows boards and matches in MLflow, and serves them for `arena ui`."""
