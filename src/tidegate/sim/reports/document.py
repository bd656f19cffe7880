"""What every report's page is made of. It needs no script, and fetches nothing."""

from html import escape

from tidegate.sim.reports.preface import Preface
from tidegate.sim.reports.terminal import Line, printable

_STYLE = """
body { margin: 0 auto; padding: 1.5rem clamp(.75rem, 3vw, 1.5rem); max-width: 72rem;
       font: 15px/1.45 system-ui, sans-serif; color: #1c2833; background: #fff; overflow-wrap: anywhere }
h1 { margin: 0 0 .4rem; font-size: clamp(1.15rem, 2.4vw, 1.5rem); line-height: 1.3 }
h2 { margin: 0; font-size: 1.05rem }
p { margin: .15rem 0 .4rem; color: #566573 }
.detail { color: inherit }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .15rem .9rem; margin: .7rem 0 0;
     padding: .6rem .8rem; border-radius: .4rem; background: #f3f6f9; font-size: .9rem }
dt { font-weight: 600 }
dd { margin: 0 }
main { display: grid; grid-template-columns: 1fr 1fr; gap: 1.25rem 2rem; margin-top: 1.25rem }
section { min-width: 0 }
.wide { grid-column: 1 / -1 }
.scrolls { overflow-x: auto }
svg { width: 100%; height: auto }
ul { margin: 0; padding-left: 1.2rem }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .2rem .6rem; text-align: right }
tbody { border-top: 1px solid #d5dde4 }
tbody th { text-align: left; font-weight: normal; padding-left: 0; min-width: 6.5rem;
           overflow-wrap: anywhere }
.bars { display: grid; grid-template-columns: fit-content(45%) 1fr; gap: .25rem .6rem; align-items: center }
.bars, .key { font-size: .85rem }
.bar { display: flex; height: .95rem }
.key span { display: inline-block; margin-right: .9rem; color: #1c2833 }
.key i { display: inline-block; width: .75rem; height: .75rem; margin-right: .3rem }
@media (max-width: 48rem) {
  main, dl { grid-template-columns: 1fr }
  table { font-size: .8rem }
  th, td { padding: .2rem .25rem }
}
"""


def document(preface: Preface, parts: list[str], last_kind: str = "wide") -> str:
    if preface.assumptions:
        items = "".join(f"<li>{escape(each)}" for each in preface.assumptions)
        parts = [*parts, section("Assumptions", "", f"<ul>{items}</ul>", last_kind)]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Tidegate report</title><style>{_STYLE}</style></head>"
        f'<body><h1>{escape(preface.result)}</h1><p class="detail">{escape(preface.detail)}</p>'
        f"<dl><dt>Traffic<dd>{escape(preface.traffic)}<dt>Setting<dd>{escape(preface.setting)}</dl>"
        f"<main>{''.join(parts)}</main></body></html>\n"
    )


def section(title: str, note: str, content: str, kind: str = "half") -> str:
    return f'\n<section class="{kind}"><h2>{escape(title)}</h2><p>{escape(note)}</p>{content}</section>'


def figures(names: list[str], groups: list[list[Line]], note: str = "", kind: str = "wide") -> str:
    head = "".join(f'<th scope="col">{escape(printable(name))}</th>' for name in names)
    bodies = ""
    for lines in groups:
        rows = (f'<tr><th scope="row">{escape(label)}<td>{"<td>".join(cells)}' for label, cells in lines)
        bodies += f"<tbody>{''.join(rows)}</tbody>"
    table = f'<div class="scrolls"><table><thead><tr><td>{head}</thead>{bodies}</table></div>'
    return section("Figures", note, table, kind)
