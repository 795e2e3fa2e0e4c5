"""Boards and matches in MLflow, and the server behind `arena ui`."""
