"""Tournaments between model-inversion defenses and attacks.

This module and `arena.toolkit` are the whole supported interface. `__init__.pyi` lists the exports.
"""

import time

import lazy_loader

__version__ = "0.1.0"
_IMPORTED_AT = time.time()

# Imported on first use: `arena --help` and `arena board` must not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
