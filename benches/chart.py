"""Draws the race's results as an SVG chart."""

from pathlib import Path

WIDTH, LEFT, ROW, TOP = 760, 110, 44, 14
OURS, PEER, TEXT = "#2a6fdb", "#a9b1bd", "#22272e"


def bar(y: int, share: float, colour: str, label: str) -> str:
    length = share * 380
    return (
        f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="15" rx="2" fill="{colour}"/>'
        f'<text x="{LEFT + length + 6:.1f}" y="{y + 12}">{label}</text>'
    )


def draw(path: Path, results: list[tuple[str, float, str, float]]) -> None:
    """Each result is a job, zarrdirect's MB/s, the best peer and its MB/s. Each job has its own scale."""
    height = 2 * TOP + ROW * len(results) - 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        f'font-family="sans-serif" font-size="12" fill="{TEXT}">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
    ]
    for number, (job, ours, peer, theirs) in enumerate(results):
        y, best = TOP + ROW * number, max(ours, theirs)
        parts += [
            f'<text x="{LEFT - 10}" y="{y + 20}" text-anchor="end" font-weight="bold">{job}</text>',
            bar(y, ours / best, OURS, f"zarrdirect, {ours:,.0f} MB/s ({ours / theirs:.1f} times)"),
            bar(y + 17, theirs / best, PEER, f"{peer}, {theirs:,.0f} MB/s"),
        ]
    path.write_text("\n".join([*parts, "</svg>\n"]))
