"""This package shows boards as HTML pages, with their plots and pictures."""
