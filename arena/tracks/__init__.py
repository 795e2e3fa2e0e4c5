"""Threat models. Each is a folder with one `Track`, and `catalogue.py` lists them."""
