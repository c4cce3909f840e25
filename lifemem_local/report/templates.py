"""Loads the HTML templates in assets/, with every value escaped."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from lifemem_local.core.formatting import format_count, format_number


@cache
def load_template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(format_number=format_number, format_count=format_count)
    return environment.get_template(name)
