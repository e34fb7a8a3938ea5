"""One self-contained HTML page."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from catto_jax.reports import plots
from catto_jax.reports.sections import Section
from catto_jax.runtime import files


def write_report(
    path: Path, *, title: str, notes: Sequence[str], sections: Sequence[Section], flags: str = ""
) -> None:
    """`notes` are paragraphs under the title. `flags` is the flag file that repeats the run."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("catto_jax.reports", ""), autoescape=True, trim_blocks=True
    )
    environment.filters["data_uri"] = plots.data_uri
    template = environment.get_template("page.html")
    files.write_text(
        path, template.render(title=title, notes=notes, sections=sections, flags=flags)
    )
