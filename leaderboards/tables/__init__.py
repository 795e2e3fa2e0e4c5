"""Boards as tables and sentences, for the terminal and for files."""
