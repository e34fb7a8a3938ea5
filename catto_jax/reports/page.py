"""One self-contained HTML page."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from catto_jax.reports import plots
from catto_jax.reports.plots import History
from catto_jax.reports.sections import Section, evaluation_section, training_section
from catto_jax.reports.summary import Summary
from catto_jax.runtime import files


def write_report(
    path: Path,
    *,
    title: str,
    notes: Sequence[str],
    evaluations: Mapping[str, Mapping[str, Summary]] = {},
    runs: Mapping[str, History] = {},
    more: Sequence[Section] = (),
    flags: str = "",
) -> None:
    """Writes the page.

    Args:
        path: Where.
        title: The heading.
        notes: Paragraphs under it.
        evaluations: By evaluation set, the summaries to show side by side.
        runs: The curves to draw together, by name.
        more: Sections to follow the evaluations.
        flags: The flag file that repeats the run.
    """
    sections = [evaluation_section(name, summaries) for name, summaries in evaluations.items()]
    sections += [*more, *([training_section(runs)] if runs else [])]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("catto_jax.reports", ""), autoescape=True, trim_blocks=True
    )
    environment.filters["data_uri"] = plots.data_uri
    template = environment.get_template("page.html")
    files.write_text(
        path, template.render(title=title, notes=notes, sections=sections, flags=flags)
    )
