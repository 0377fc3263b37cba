"""Formats the results as Markdown.

`results` is {case name: {"ours": measurements, "peer": measurements}}. A ratio is the peer's time
divided by ohmtorch's, so ohmtorch is faster where it exceeds 1.
"""

from itertools import groupby
from statistics import geometric_mean

#: The additional measurements of the "scaling" group.
GROWTH_KEYS = ("time growth", "memory growth")
WORST_CASE_COUNT = 15


def format_row(cells):
    return f"| {' | '.join(cells)} |"


def format_table(header, rows):
    separator = "|---" * len(header) + "|"
    return "\n".join([format_row(header), separator, *rows])


def compute_ratios(results):
    """Return the ratio of each case that both packages completed."""
    return {
        name: result["peer"]["ms"] / result["ours"]["ms"]
        for name, result in results.items()
        if "ms" in result["ours"] and "ms" in result["peer"]
    }


def format_case_row(name, result, extra_keys=()):
    cells = [name]
    for measurements in result.values():
        is_timed = "ms" in measurements
        cells.append(f"{measurements['ms']:.3f}" if is_timed else measurements["status"])
    ratio = compute_ratios({name: result}).get(name)
    cells.append(f"{ratio:.3g}" if ratio else "")
    for key in extra_keys:
        for measurements in result.values():
            cells.append(f"{measurements[key]:.1f}" if key in measurements else "")
    return format_row(cells)


def format_mean_ratio(results):
    ratios = compute_ratios(results)
    if not ratios:
        return ""
    return f"Geometric mean of {len(ratios)} ratios: {geometric_mean(ratios.values()):.2f}"


def get_group_name(case_name):
    return case_name.partition("/")[0]


def format_report(results, peer_package):
    """Return a table for each group, then the worst ratios, then each package's errors."""
    header = ["Case", "ohmtorch (ms)", f"{peer_package} (ms)", "Ratio"]
    paragraphs = []
    for group_name, case_names in groupby(results, get_group_name):
        group_results = {name: results[name] for name in case_names}
        extra_keys = GROWTH_KEYS if group_name == "scaling" else ()
        extra_header = [
            f"{key.capitalize()}, {package}"
            for key in extra_keys
            for package in ("ohmtorch", peer_package)
        ]
        rows = [format_case_row(name, result, extra_keys) for name, result in group_results.items()]
        table = format_table(header + extra_header, rows)
        paragraphs += [f"## {group_name}", table, format_mean_ratio(group_results)]

    if ratios := compute_ratios(results):
        worst_names = sorted(ratios, key=ratios.get)[:WORST_CASE_COUNT]
        rows = [format_case_row(name, results[name]) for name in worst_names]
        paragraphs += ["## Worst ratios", format_table(header, rows), format_mean_ratio(results)]

    error_titles = {"peer": f"Not completed by {peer_package}", "ours": "Failures of ohmtorch"}
    for side, title in error_titles.items():
        errors = [
            f"- {name}: {result[side]['error']}"
            for name, result in results.items()
            if "error" in result[side]
        ]
        if errors:
            paragraphs += [f"## {title}", "\n".join(errors)]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)
