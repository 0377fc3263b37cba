"""The table type that the analysis functions return, with text, CSV and plot output."""

import csv
import html
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

TableRow = dict[str, object]


class Table:
    """A list of rows that all have the same column names.

    `table["mean"]` returns a column as a list, and `table[0]` returns a row as a dict.
    `pandas.DataFrame(table.rows)` converts the table.

    Attributes:
        rows: One dict for each row, from column name to value.
    """

    def __init__(self, rows: list[TableRow]) -> None:
        self.rows = rows

    @property
    def columns(self) -> list[str]:
        """The column names, from left to right."""
        return list(self.rows[0])

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[TableRow]:
        return iter(self.rows)

    @overload
    def __getitem__(self, key: str) -> list[Any]: ...

    @overload
    def __getitem__(self, key: int) -> TableRow: ...

    def __getitem__(self, key: str | int) -> list[Any] | TableRow:
        if isinstance(key, str):
            return [row[key] for row in self.rows]
        return self.rows[key]

    def __repr__(self) -> str:
        lines = [self.columns]
        for row in self.rows:
            lines.append([_format_value(value) for value in row.values()])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)

    def _repr_html_(self) -> str:
        """Return the table as HTML, which notebooks display."""
        lines = [_format_html_row("th", self.columns)]
        lines += [_format_html_row("td", row.values()) for row in self.rows]
        # These classes keep a notebook's MathJax from typesetting text between dollar signs.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(lines)}</table>'

    def to_csv(self, path: str | Path) -> None:
        """Write the table as a UTF-8 CSV file with a header row.

        Text that a spreadsheet program would evaluate as a formula gets a leading apostrophe.

        Args:
            path: The output file. An existing file is overwritten.
        """
        with Path(path).open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(map(escape_formula, self.columns))
            for row in self.rows:
                writer.writerow(map(escape_formula, row.values()))

    def plot(self, path: str | Path | None = None) -> "Figure":
        """Plot the result of `sweep` or `sensitivity`, with one panel for each metric.

        Args:
            path: The image file to write. If None, the figure is not saved.

        Returns:
            The Matplotlib figure.

        Raises:
            KeyError: If the table has no "metric" column, as for `cost` and `analog_summary`.
        """
        from matplotlib.figure import Figure  # slow to import

        metric_names = list(dict.fromkeys(self["metric"]))
        panel_count = len(metric_names)
        figure_size = 6.4 * panel_count, self._get_figure_height(panel_count)
        figure = Figure(figsize=figure_size, layout="constrained")
        panels = figure.subplots(1, panel_count, squeeze=False)[0]
        for axes, metric_name in zip(panels, metric_names, strict=True):
            metric_table = Table([row for row in self.rows if row["metric"] == metric_name])
            self._draw_panel(axes, metric_table, escape_mathtext(metric_name))
            axes.grid(alpha=0.3)
        if path is not None:
            figure.savefig(path, dpi=150)
        return figure

    def _get_figure_height(self, panel_count: int) -> float:
        """Return the height of the figure in inches."""
        return 4.2

    def _draw_panel(self, axes: "Axes", metric_table: "Table", metric_label: str) -> None:
        """Draw `metric_table`, which holds the rows of one metric."""
        raise NotImplementedError


def _format_value(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _format_html_row(cell_tag: str, values: Iterable[object]) -> str:
    cells = [f"<{cell_tag}>{html.escape(_format_value(value))}</{cell_tag}>" for value in values]
    return f"<tr>{''.join(cells)}</tr>"


def escape_mathtext(value: object) -> str:
    """Return `value` as a Matplotlib label. An unescaped dollar sign would start mathtext."""
    return str(value).replace("$", r"\$")


def escape_formula(value: object) -> int | float | str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate. Numbers are unchanged."""
    if isinstance(value, int | float):
        return value
    text = str(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return "'" + text if is_formula else text
