"""A plan as one HTML page that needs no other file."""

import jinja2

from meshformer.io.units import counted, in_bytes, in_seconds
from meshformer.planning import figures, pictures, words
from meshformer.planning.costs import Plan
from meshformer.planning.duration import Duration


def page(
    title: str,
    plans: list[Plan],
    duration: Duration | None = None,
    next_step: tuple[str, str] | None = None,
) -> str:
    """The page that shows the first plan in full, and ranks the others. All text is escaped.

    `next_step` is an instruction, and the command that trains with the first plan.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("meshformer.planning", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(figures=figures, pictures=pictures, words=words, counted=counted)
    environment.filters.update(in_bytes=in_bytes, in_seconds=in_seconds, commas="{:,}".format)
    environment.tests["gap"] = lambda host: isinstance(host, pictures.Gap)
    template = environment.get_template("page.html.jinja")
    return template.render(title=title, plans=plans, duration=duration, next_step=next_step)
