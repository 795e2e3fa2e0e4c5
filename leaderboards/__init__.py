"""This package shows ranked boards in the terminal, in pages and in MLflow."""
