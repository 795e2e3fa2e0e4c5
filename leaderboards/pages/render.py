"""Rendering self-contained HTML pages. Every value is escaped."""

import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

TEMPLATES = Path(__file__).parent / "templates"


def _breakable(name: str) -> Markup:
    """So that a SPEC wraps between its parts, and not within a word."""
    return Markup("<wbr>").join(re.split(r"(?<=\w\()(?=\w+=)|(?<=[\w)]\+)(?=[^\W\d])", name))


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["breakable"] = _breakable
    return environment.get_template(template).render(**values)
