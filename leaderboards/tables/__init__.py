"""This package writes boards as tables and sentences, for the terminal and for files."""
