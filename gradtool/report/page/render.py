"""Fills a page's template. Every value is escaped, so a name from a user's file stays text."""

from __future__ import annotations

import base64
import hashlib

import jinja2
from markupsafe import Markup

from gradtool.messages import printable
from gradtool.names import counted, shortened
from gradtool.report.long_names import parts_of


def _printable(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def render(template: str, **values: object) -> str:
    """The page as HTML, with its style and script inline. Its security policy runs no other script."""
    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(
        loader=loader,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(counted=counted, parts_of=parts_of, shortened=shortened)
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
    style, script = (loader.get_source(environment, name)[0] for name in ("page.css", "charts.js"))
    return environment.get_template(template).render(
        values,
        style=Markup(style),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )
