"""The HTML report without Quarto: the same page, without mathematics or Quarto's Markdown extensions."""

import html
import mimetypes
import re
from base64 import b64encode
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import mistune
from bs4 import BeautifulSoup
from pybtex.database import parse_file
from pybtex.richtext import Text
from pybtex.style.formatting.plain import Style

from rankpick.exceptions import RunError
from rankpick.report.project import NOTEBOOK_FILE, SUPPORT_DIRECTORY, find_project_file
from rankpick.report.staging import WORD_JOINER, parse_cell_options, parse_notebook

_REFERENCE = r"(?<!\w)@(\w(?:[\w.:-]*\w)?)"
_HEADING_ATTRIBUTES = re.compile(r"\s*\{([.#][^{}]*)\}\s*$")
_RAW_HTML = re.compile(r"(`{3,})\{=html\}\n(.*?)\n\1", re.S)
_PLOT_REPR = re.compile(r"\[?<(matplotlib|seaborn)\.")
_AMPERSAND_PLACEHOLDER = "\ue000"  # keeps character references encoded, so that an escaped @ is not a citation


def _convert_output(output: dict[str, Any], is_markdown: bool) -> str:
    data = output.get("data", {})
    if "text/markdown" in data:  # a blank line would end an HTML block
        return _RAW_HTML.sub(lambda match: re.sub(r"\n\s*", "\n", match[2]), data["text/markdown"])
    if "image/png" in data:
        return f"![](data:image/png;base64,{''.join(data['image/png'].split())})"
    text = (output.get("text") or data.get("text/plain") or "").replace(WORD_JOINER, "")
    if _PLOT_REPR.match(text):
        return ""
    return text if is_markdown or not text else f"<pre>{html.escape(text)}</pre>"


def _convert_cell(cell: dict[str, Any]) -> str:
    """Convert a staged cell to Markdown."""
    text = cell["source"]
    if "notebook-only" in cell["metadata"].get("tags", []) or cell["cell_type"] == "raw":
        return ""
    if cell["cell_type"] == "code":
        options = parse_cell_options(text)
        outputs = cell["outputs"] if options.get("include", True) and options.get("output", True) else []
        return "\n\n".join(_convert_output(output, options.get("output") == "asis") for output in outputs)
    for name, bundle in cell.get("attachments", {}).items():
        mime_type, content = next(iter(bundle.items()))
        text = text.replace(f"(attachment:{quote(name)})", f"(data:{mime_type};base64,{''.join(content.split())})")
    return text


def _nest_groups(page: Any) -> None:
    for index, end in enumerate(page.select(".group-end")):
        start = end.find_previous_sibling(class_="group-start")
        while start.next_sibling is not end:
            start.append(start.next_sibling)
        end.decompose()
        start.name, start["class"] = "section", ["group", start["data-group"]]
        start["id"] = start["data-key"] or f"group-{index + 1}"


def _get_opening_tag(element: Any) -> str | None:
    """Return the tag name, looking inside `page.screen_only()`, which may start a section."""
    if element.name and "screen-only" in element.get("class", []) and (first_child := element.find()):
        return first_child.name
    return element.name


def _nest_sections(page: Any) -> None:
    for index, heading in enumerate(page.find_all(["h2", "h3", "h4"], recursive=False)):
        attributes: list[str] = []
        if heading.contents and (match := _HEADING_ATTRIBUTES.search(text := str(heading.contents[-1]))):
            attributes = match[1].split()
            heading.contents[-1].replace_with(text[: match.start()])
        slug = re.sub(r"\W+", "-", heading.get_text().lower()).strip("-")  # as Pandoc derives it
        default_id = slug if slug and not page.find(id=slug) else f"section-{index + 1}"
        section = heading.wrap(page.new_tag("section"))
        section["class"] = ["group", *(item[1:] for item in attributes if item.startswith("."))]
        section["id"] = next((item[1:] for item in attributes if item.startswith("#")), default_id)
        closing_tags = [f"h{level}" for level in range(1, int(heading.name[1]) + 1)]
        while section.next_sibling is not None and _get_opening_tag(section.next_sibling) not in closing_tags:
            section.append(section.next_sibling)


def _number_floats(page: Any) -> dict[str, str]:
    """Number the figures and tables. Returns each one's name, such as "Figure S1", by its label."""
    for caption in page.select(".figure-caption"):
        paragraph = caption.find_previous_sibling("p")
        paragraph.img.attrs = {"src": f"figures/{quote(caption['data-file'])}.svg", "alt": caption["data-description"]}
        caption.wrap(page.new_tag("div", attrs=caption.attrs | {"class": "captioned-figure"})).insert(0, paragraph)
    names = {}
    for kind, prefix in (("figure", "fig"), ("table", "tbl")):
        count = 0
        for container in page.select(f".captioned-{kind}"):
            caption = container.select_one(f".{kind}-caption")
            caption["class"] = ["caption"]
            if not container.find_parent(class_="screen-only"):
                count += 1
                container["id"] = f"{prefix}-{container['data-key']}"
                names[container["id"]] = f"{kind.capitalize()} S{count}"
                (caption.p or caption).insert(0, f"{names[container['id']]}. ")
    return names


def _resolve_references(page: Any, float_names: dict[str, str]) -> None:
    """Replace each `@fig-NAME` and citation with its text, and list the cited entries."""
    entries, cited_entries = parse_file(find_project_file("reports/references.bib"), "bibtex").entries, {}

    def format_reference(match: re.Match[str], is_bracketed: bool = False) -> str:
        if match[1] not in entries:
            return float_names.get(match[1], match[0])
        entry = cited_entries[match[1]] = entries[match[1]]
        surnames = [" ".join(person.prelast_names + person.last_names) for person in entry.persons.get("author", [])]
        authors = f"{surnames[0]} et al." if len(surnames) > 2 or "others" in surnames else " and ".join(surnames)
        year = entry.fields.get("year", "")
        return f"{Text.from_latex(authors)} {year if is_bracketed else f'({year})'}"

    def format_bracketed(match: re.Match[str]) -> str:
        return f"({re.sub(_REFERENCE, partial(format_reference, is_bracketed=True), match[1])})"

    for text in page.find_all(string=re.compile("@")):
        if not text.find_parent(["pre", "code"]):
            text.replace_with(re.sub(_REFERENCE, format_reference, re.sub(r"\[(@[^\]]*)\]", format_bracketed, text)))
    for entry in Style().format_entries(list(cited_entries.values())):
        paragraph = page.new_tag("p", attrs={"class": "csl-entry"}, string=entry.text.render_as("text"))
        (page.find(id="refs") or page).append(paragraph)


def _embed_images(page: Any, directory: Path) -> None:
    for image in page.select("img:not([src^='data:'], [src*='://'])"):
        path = directory / unquote(image.get("src", ""))
        if not path.is_file():
            raise RunError(f"The report's image {image.get('src')} was not found.")
        image["src"] = f"data:{mimetypes.guess_type(path)[0]};base64,{b64encode(path.read_bytes()).decode()}"


def write_plain_page(directory: Path) -> None:
    """Write report.html in `directory` from its staged notebook."""
    title = html.escape((directory / SUPPORT_DIRECTORY / "title.txt").read_text(encoding="utf-8"))
    cells = parse_notebook((directory / NOTEBOOK_FILE).read_bytes())["cells"]
    markdown = re.sub(r"&#(?=\d+;)", f"{_AMPERSAND_PLACEHOLDER}#", "\n\n".join(map(_convert_cell, cells)))
    page: Any = BeautifulSoup(str(mistune.html(markdown)), "html.parser")
    for element in page.select(".notebook-only"):
        element.extract()
    _nest_groups(page)
    _nest_sections(page)
    _resolve_references(page, _number_floats(page))
    _embed_images(page, directory)
    toc_items = "".join(
        f'<li><a href="#{heading.parent["id"]}">{heading.decode_contents()}</a></li>'
        for heading in page.select("section[id]:not(.paper-only) > h2")
    )
    table_keys = dict.fromkeys(element["data-key"] for element in page.select(".captioned-table, .searchable"))
    license_text, *scripts, css = (
        path.read_text(encoding="utf-8")
        for path in (
            find_project_file("reports/assets/datatables/License.txt"),
            *(directory / SUPPORT_DIRECTORY / "tables" / f"{key}.js" for key in table_keys),
            find_project_file("reports/assets/datatables/dataTables.min.js"),
            find_project_file("reports/assets/report.js"),
            find_project_file("reports/theme.css"),
        )
    )
    body = f'<nav id="TOC"><h2>Contents</h2><ul>{toc_items}</ul></nav>\n{page}'.replace(_AMPERSAND_PLACEHOLDER, "&")
    (directory / "report.html").write_text(
        f'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title>\n'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{css}</style></head><body>\n'
        f'<a class="index-link" href="../index.html">All reports</a><h1>{title}</h1>\n{body}\n'
        f"<!--\n{license_text}-->\n<script>{'</script><script>'.join(scripts)}</script></body></html>\n",
        encoding="utf-8",
    )
