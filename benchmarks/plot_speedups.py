"""Draws docs/speed.png from the speed-up columns of the tables in docs/performance.md.

python -m benchmarks.plot_speedups
"""

from pathlib import Path

from matplotlib.figure import Figure

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
TITLE_BY_SECTION = {"CPU": "Two CPU cores", "GPU": "H100"}
GROUP_HEIGHT = 0.8  # the total height of one workload's bars


def split_table_row(line):
    return [cell.strip() for cell in line.split("|")[1:-1]]


def read_speedups(section):
    """Return {column name: {workload: speed-up}} from the first table of a section."""
    text = (DOCS_DIRECTORY / "performance.md").read_text().split(f"## {section}\n")[1]
    table = text[text.index("|") :].split("\n\n")[0]
    header, _separator, *rows = map(split_table_row, table.splitlines())
    return {
        column_name: {row[0]: float(row[column_index]) for row in rows}
        for column_index, column_name in enumerate(header)
        if column_name.startswith("Speed-up")
    }


def draw_panel(axes, title, speedups_by_column):
    """Draw one horizontal bar for each workload and column, starting at a speed-up of 1."""
    bar_height = GROUP_HEIGHT / len(speedups_by_column)
    for column_index, (column_name, speedups) in enumerate(speedups_by_column.items()):
        offset = bar_height * (column_index + 0.5) - GROUP_HEIGHT / 2
        positions = [row_index + offset for row_index in range(len(speedups))]
        widths = [speedup - 1 for speedup in speedups.values()]
        label = column_name.removeprefix("Speed-up, ")
        bars = axes.barh(positions, widths, bar_height, left=1, label=label)
        bar_labels = [f"{speedup:g}" for speedup in speedups.values()]
        axes.bar_label(bars, bar_labels, padding=2, fontsize=7)
    workload_names = list(next(iter(speedups_by_column.values())))
    axes.set_yticks(range(len(workload_names)), workload_names)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=title, xscale="log", xlim=(0.8, 170), xlabel="times as fast as aihwkit")
    axes.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
    axes.invert_yaxis()


def main():
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    panels = figure.subplots(1, len(TITLE_BY_SECTION))
    for axes, (section, title) in zip(panels, TITLE_BY_SECTION.items(), strict=True):
        draw_panel(axes, title, read_speedups(section))
    panels[-1].legend(loc="lower right", frameon=False)
    figure.savefig(DOCS_DIRECTORY / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
