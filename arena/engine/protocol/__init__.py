"""Protocols: their schema, their files and their resolution into plugins and data."""
