"""Boards as HTML pages, with their plots and pictures."""
