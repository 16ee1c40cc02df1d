"""Draws docs/performance.svg from the figures in docs/performance.md: each work that a peer has done too."""

from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
RATE = "Rows per CPU-s"
WIDTH, BARS_START, LONGEST_BAR = 760, 220, 380
TOP, BAR_HEIGHT, GAP = 48, 18, 14
STYLE = "text{font:13px sans-serif;fill:#1f2328}.title{font-weight:bold}rect{fill:#afb8c1}.inlet{fill:#0969da}"


def cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip("|").split("|")]


def rates(page: str) -> dict[str, dict[str, int]]:
    """By work and program. A line that names no work has that of the line above."""
    header, _, *lines = next(block for block in page.split("\n\n") if block.startswith("| Work | By |")).splitlines()
    found: dict[str, dict[str, int]] = {}
    work = ""
    for row in (dict(zip(cells(header), cells(line), strict=True)) for line in lines):
        work = row["Work"] or work
        found.setdefault(work, {})[row["By"]] = int(row[RATE].replace(",", ""))
    return {work: programs for work, programs in found.items() if len(programs) > 1}


def draw(works: dict[str, dict[str, int]]) -> str:
    shapes = ['<text class="title" x="16" y="26">Rows per CPU-second. Each pair has its own scale.</text>']
    y = TOP
    for work, programs in works.items():
        shapes.append(f'<text x="16" y="{y + BAR_HEIGHT + 4}">{escape(work)}</text>')
        for program, rate in programs.items():
            length, kind = round(LONGEST_BAR * rate / max(programs.values())), "inlet" if program == "inlet" else "peer"
            shapes.append(f'<rect class="{kind}" x="{BARS_START}" y="{y}" width="{length}" height="{BAR_HEIGHT - 2}"/>')
            shapes.append(f'<text x="{BARS_START + length + 6}" y="{y + 13}">{escape(program)} {rate:,}</text>')
            y += BAR_HEIGHT
        y += GAP
    start = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}">'
    paper = f'<path d="M0 0H{WIDTH}V{y}H0z" fill="#fff"/>'
    return "\n".join([start, f"<style>{STYLE}</style>", paper, *shapes, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "performance.svg").write_text(draw(rates((DOCS / "performance.md").read_text())))
