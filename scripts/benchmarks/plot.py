"""A panel for each group of results, with a bar for each contender."""

from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from scripts.benchmarks.results import Result

_OURS, _PEER, _LIMIT = "#1a7f4b", "#9aa5b1", "#c0392b"


def plot(results: list[Result], card: str, path: Path) -> None:
    """Cases differ by orders of magnitude, so each is scaled to its own longest bar."""
    groups: dict[tuple[str, str], dict[str, dict[str, float]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for result in results:
        groups[result.group, result.unit][result.case].update(result.figures)
    compared = {
        key: cases for key, cases in groups.items() if any(len(f) > 1 for f in cases.values())
    } or groups
    heights = [
        2 + sum(len(figures) + 1 for figures in cases.values()) for cases in compared.values()
    ]
    columns: list[list[int]] = [[], [], []]
    for index in range(len(heights)):
        min(columns, key=lambda column: sum(heights[i] for i in column)).append(index)
    tallest = max(sum(heights[i] for i in column) for column in columns)

    figure = Figure(figsize=(16, 1 + 0.17 * tallest), layout="constrained")
    figure.suptitle(f"pyruntime on an {card}")
    panels = list(compared.items())
    for column, area in zip(columns, figure.subfigures(1, 3), strict=True):
        ratios = [heights[i] for i in column] + [1 + tallest - sum(heights[i] for i in column)]
        all_axes = area.subplots(len(ratios), height_ratios=ratios, squeeze=False)[:, 0]
        for axes in all_axes:
            axes.set(xlim=(-0.75, 1.2))
            axes.axis("off")
        for index, axes in zip(column, all_axes, strict=False):
            (group, unit), cases = panels[index]
            axes.set_title(
                f"{group} ({unit}, {'more' if unit.endswith('/s') else 'less'} is better)",
                fontsize=10,
            )
            line = 0
            for case, figures in cases.items():
                axes.text(-0.75, line, case, va="center", fontsize=8, weight="bold")
                for name, value in figures.items():
                    line -= 1
                    colour = (
                        _LIMIT
                        if name == "limit"
                        else _OURS
                        if name.startswith("pyruntime")
                        else _PEER
                    )
                    length = value / max(figures.values())
                    axes.barh(line, length, color=colour)
                    axes.text(-0.02, line, name, ha="right", va="center", fontsize=8)
                    axes.text(
                        length + 0.02,
                        line,
                        f"{value:,.{0 if value >= 100 else 2}f}",
                        va="center",
                        fontsize=8,
                    )
                line -= 1
            axes.set_ylim(line, 1)
    figure.savefig(path, dpi=80)
