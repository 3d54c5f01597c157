"""Builds HTML in which every piece of text is escaped unless it was built here."""

import html
from collections.abc import Iterable, Sequence

from hfrecipes.escaping import plain

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --soft: #5b6575; --line: #dde1e8; --paper: #fff; --tint: #f4f6f9; }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e6e9ef; --soft: #a0a9b8; --line: #363d4a; --paper: #161a21; --tint: #1f252e; }
}
body { margin: 0 auto; padding: 1.5rem 1rem 4rem; max-width: 60rem; background: var(--paper); color: var(--ink);
  font: 16px/1.5 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; margin: 0; } h2 { font-size: 1.15rem; margin: 2.2rem 0 .6rem; } p { margin: .4rem 0; }
.soft, figcaption, th { color: var(--soft); } .soft { font-size: .9rem; }
.verdict { margin: 1rem 0; padding: .7rem 1rem; background: var(--tint); border-left: 6px solid #b7891b; }
.verdict p:first-child { font-size: 1.15rem; font-weight: 600; }
.better { border-color: #1f9254; } .worse, .failed { border-color: #cf3b3b; }
.scroll { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .6rem; border-bottom: 1px solid var(--line); text-align: left; vertical-align: top; }
th { font-weight: 500; font-size: .9rem; } th:first-child, td:first-child { padding-left: 0; }
.numbers { overflow-wrap: normal; } .numbers :is(th, td):not(:first-child) { text-align: right; }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 19rem), 1fr)); gap: .6rem 1.2rem; }
.sample { margin-bottom: 1.2rem; } .sample > p { font-weight: 600; }
.output, pre { margin: 0; padding: .5rem .8rem; background: var(--tint); white-space: pre-wrap; }
mark { background: #ffd75e66; color: inherit; border-radius: 2px; }
@media (max-width: 30rem) { table { font-size: .8rem; } th { font-size: inherit; } th, td { padding: .3rem; } }
figure { margin: 0; } svg { width: 100%; height: auto; } details { margin-top: .8rem; }
"""


class Html(str):
    """Markup that is safe as it is."""


def escape(text: object) -> Html:
    return text if isinstance(text, Html) else Html(html.escape(plain(str(text))))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """An attribute's `_` is written `-`, and `class_` is `class`. None and False are left out of the children."""
    spelled = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items()
    )
    return Html(f"<{name}{spelled}>{join(children)}</{name}>")


def join(children: Iterable[object]) -> Html:
    return Html("".join(escape(child) for child in children if child is not None and child is not False))


def table(rows: Sequence[Sequence[object]], *, numbers: bool = True) -> Html:
    """The first row is the header."""
    lines = [tag("tr", *(tag("td" if at else "th", cell) for cell in row)) for at, row in enumerate(rows)]
    return tag("div", tag("table", *lines, class_="numbers" * numbers), class_="scroll")


def marked(text: str, spans: Iterable[Sequence[int]]) -> Html:
    pieces: list[object] = []
    done = 0
    for start, end in sorted(map(tuple, spans)):
        if start >= done:
            pieces += [text[done:start], tag("mark", text[start:end])]
            done = end
    return join([*pieces, text[done:]])


def document(title: str, *body: object) -> str:
    """One file that needs no network, and may use none."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"{tag('title', title)}<style>{_STYLE}</style></head>{tag('body', *body)}</html>\n"
    )
