"""Markdown text: escaping, number formats, and Jinja templates in which every value renders literally."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from math import isfinite
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from rankpick.exceptions import InputError
from rankpick.report.project import PACKAGED_DIRECTORY, UPGRADE_HINT, find_project_file
from rankpick.utils.text import format_count, format_list, format_number, format_significant

# Punctuation that is markup anywhere, that smart typography would join, or that would open a list.
_MARKUP = re.compile(r"""[\\`*_{}\[\]<>#|$@~^&"':]|(?<=\.)\.|(?<=-)-|^[-+(=%]|(?<=\w)[.)](?= )""")


def escape_markdown(text: object) -> str:
    """Convert `text` to one line of Markdown that renders it literally.

    >>> escape_markdown("*a* <b>")
    '&#42;a&#42; &#60;b&#62;'
    """
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", " ".join(str(text).split()))


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)


class PathRedactor:
    """Removes the directories of absolute paths, which can name a user or a server, from text that will be shared.

    A path below the working directory becomes relative to it. Any other path among the nested `values` is reduced
    to its name, or to its part from the first wildcard.

    >>> PathRedactor({"path": "/data/ann/a.csv"}).redact("/data/ann/a.csv: line 3")
    'a.csv: line 3'
    """

    def __init__(self, values: Any = None) -> None:
        directories = {Path.cwd(), Path.home(), PACKAGED_DIRECTORY}
        for path in map(Path, _iter_strings(values)):
            if path.is_absolute() and not path.is_relative_to(Path.cwd()):
                directories |= {parent for parent in path.parents if "*" not in str(parent)}
        prefixes = {str(directory / "_")[:-1] for directory in directories if directory != directory.parent}
        encoders = (str, escape_markdown, json.dumps, partial(json.dumps, ensure_ascii=False))
        forms = {encode(prefix).strip('"') for prefix in prefixes for encode in encoders}
        alternatives = "|".join(map(re.escape, sorted(forms, key=len, reverse=True))) or "(?!)"
        self._pattern = re.compile(rf"(?:(?<![\w/+.])|(?<=\\n))(?:{alternatives})")  # \n is a line break in JSON

    def redact(self, text: str) -> str:
        """Redact plain text, escaped Markdown or JSON."""
        return self._pattern.sub("", text)


def format_percent(fraction: float, decimals: int = 0) -> str:
    """Format `fraction` as a percentage, or as a dash if it is not finite.

    >>> format_percent(0.4126, 1)
    '41.3%'
    """
    return f"{100 * fraction:z.{decimals}f}%" if isfinite(fraction) else "–"


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds, minutes or hours, rounded."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _escape_value(value: Any) -> Markup:
    if isinstance(value, Markup):
        return value
    text = str(value)
    prefix = " " if text[:1].isspace() else ""  # `escape_markdown` strips, and {{ " and" if more }} needs its space
    suffix = " " if text[-1:].isspace() else ""
    return Markup(prefix + escape_markdown(text) + suffix)


def _read_template(name: str) -> str | None:
    path = find_project_file(f"reports/templates/{name}")
    return path.read_text(encoding="utf-8") if path.is_file() else None


def _load_template(name: str) -> tuple[str, None, Callable[[], bool]] | None:
    """A compiled template is reused until its text changes, as when it is edited while Jupyter runs."""
    source = _read_template(name)
    return None if source is None else (source, None, lambda: _read_template(name) == source)


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FunctionLoader(_load_template),
    autoescape=True,
    finalize=_escape_value,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters.update(
    number=format_significant,
    brief=format_number,
    percent=format_percent,
    counted=format_count,
    listed=lambda items, max_items=8: format_list([str(item) for item in items], max_items),
)


def render_template(name: str, values: Mapping[str, Any]) -> str:
    """Render reports/templates/`name`.md with `values`, as Markdown."""
    try:
        return _ENVIRONMENT.get_template(f"{name}.md").render(values).strip()
    except jinja2.TemplateNotFound as error:
        raise InputError(f"There is no template reports/templates/{error.name}.") from None
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"reports/templates/{error.name}, line {error.lineno}: {error.message}") from None
    except Exception as error:  # not chained, because IPython fails to format the frames of a template
        raise InputError(f"reports/templates/{name}.md: {error}. {UPGRADE_HINT}") from None


def render_string(template: str, values: Mapping[str, Any]) -> str:
    """Render the template source `template` with `values`, as Markdown.

    >>> render_string("**{{ n|counted('gene') }}** of {{ name }}", {"n": 1200, "name": "a*b"})
    '**1,200 genes** of a&#42;b'
    """
    try:
        return _ENVIRONMENT.from_string(template).render(values).strip()
    except Exception as error:  # as in `render_template`
        raise InputError(f"{error}, in the text: {template}") from None
