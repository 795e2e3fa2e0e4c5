"""What a plugin's docstrings say of its source and its parameters."""

import re
from dataclasses import is_dataclass

from docstring_parser import Docstring
from docstring_parser.attrdoc import add_attribute_docstrings


def facts_of(plugin: type) -> dict[str, str]:
    return dict(re.findall(r"^\s*(Source|Against|Cost): (.+)$", plugin.__doc__ or "", re.MULTILINE))


def meanings_of(plugin: type) -> dict[str, str]:
    """Map each parameter to the docstring beneath its field. The class must come from a file."""
    found = Docstring()
    for kind in filter(is_dataclass, plugin.__mro__):
        add_attribute_docstrings(kind, found)
    return {one.arg_name: " ".join((one.description or "").split()) for one in found.params}
