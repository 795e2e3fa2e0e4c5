"""A page may be mailed, so this module escapes every value and keeps private things out."""

import base64
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from arena.hashing import checksum
from arena.notices import without_paths
from arena.store.folder import PRIVATE_PICTURES, Files

TEMPLATES = Path(__file__).parent / "templates"


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def pictures_beside(page: str) -> str:
    """Name the folder that holds a page's private pictures."""
    return f"{PRIVATE_PICTURES}/{Path(page).stem}"


@dataclass
class Page:
    """A page collects the files that it links to while it is being built."""

    name: str
    shares_pictures: bool = False
    downloads: str | None = ""
    """Tables and figures go in this folder, seen from the page. With None, they are embedded."""
    links: Mapping[str, str] = field(default_factory=dict)
    """These names of entries lead to other pages."""
    files: Files = field(default_factory=dict)

    def offer(self, name: str, content: bytes, is_picture: bool = False) -> str:
        """Add a download, and return its link."""
        if is_picture and not self.shares_pictures:
            return self._link(f"{pictures_beside(self.name)}/{Path(name).name}", content)
        link = self._link(f"{self.downloads or ''}{name}", content)
        return data_uri(content, "application/octet-stream") if self.downloads is None else link

    def picture(self, png: bytes, is_public: bool = False) -> str:
        """Add an image that shows the user's data, and return its source."""
        if self.shares_pictures or is_public:
            return data_uri(png, "image/png")
        return self.offer(f"{checksum(png)[:16]}.png", png, is_picture=True)

    def _link(self, name: str, content: bytes) -> str:
        self.files[name] = content
        return quote(name)

    def render(self, template: str, **values: Any) -> Files:
        html = _environment().get_template(template).render(page=self, **values)
        return self.files | {self.name: html.encode()}


@functools.cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shareable,
    )
    environment.filters |= {"breakable": _breakable, "prose": _prose}
    return environment


def _shareable(value: Any) -> Any:
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return without_paths(value) if is_text and not value.startswith("data:") else value


def _breakable(name: str) -> Markup:
    """Let a long SPEC wrap between its parts, so that it does not break within a word."""
    parts = re.split(r"(?<=\w{10}\()(?=\w+=)|(?<=[\w)]\+)(?=[^\W\d])", without_paths(name))
    return Markup("<wbr>").join(parts)


def _prose(text: str) -> Markup:
    """Show as code what a docstring puts between backticks."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(without_paths(text))))
