"""A report as one web page that needs no network."""

from importlib.util import find_spec

import jinja2

from tightfit_remat import format_size
from tightfit_report import _stacks, _summary
from tightfit_report._decisions import ACTIONS
from tightfit_report._figures import Figures
from tightfit_report._units import format_flops, share


def page(report: Figures, title: str, subtitle: str) -> str:
    if find_spec("matplotlib") is None:
        raise ModuleNotFoundError(
            "The web page needs matplotlib (the html extra), which is not installed. "
            'Run: pip install "matplotlib>=3.8" (with uv: uv pip install "matplotlib>=3.8")',
            name="matplotlib",
        )
    from tightfit_report import _plots

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tightfit_report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(size=format_size, flops=format_flops, share=share)
    return environment.get_template("_page.html").render(
        report=report,
        title=title,
        subtitle=subtitle,
        summary=_summary,
        stacks=_stacks,
        plots=_plots,
        actions=ACTIONS,
    )
