"""What every page shares: the templates, the stylesheet, and the policy that keeps a page to itself."""

import base64
import hashlib
import json
from datetime import UTC, datetime
from functools import cache, partial
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

import roundpen
from roundpen.core.text import format_size, printable
from roundpen.report import markup


def render_page(template: str, /, **context: object) -> str:
    """Fill a template that extends base.html. A page runs no script, fetches nothing, and has no style attributes."""
    return _environment().get_template(template).render(context)


@cache
def _environment() -> Environment:
    """It keeps the compiled templates, and a job has a page for each trial."""
    environment = Environment(
        loader=PackageLoader("roundpen.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        plain=markup.plain,
        highlight=markup.highlight,
        markdown=markup.markdown,
        size=format_size,
        duration=format_duration,
        cost=format_cost,
        moment=format_moment,
        number="{:,}".format,
        counted=counted,
        json=partial(json.dumps, ensure_ascii=False),
    )
    style = (files("roundpen.report") / "templates" / "style.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; img-src data:; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    )
    environment.globals.update(style=Markup(style), policy=policy, version=roundpen.__version__)
    return environment


def _shown(value: object) -> object:
    return printable(value) if type(value) is str else value


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def format_cost(dollars: float | None) -> str:
    if dollars is None:
        return "unknown"
    return f"${dollars:.4f}" if 0 < dollars < 1 else f"${dollars:,.2f}"


def format_moment(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M} UTC"
