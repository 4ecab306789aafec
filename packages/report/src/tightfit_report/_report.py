"""A step's report, as text, JSON or a web page."""

import json
from dataclasses import asdict, dataclass

from tightfit_report._figures import Figures
from tightfit_report._footprint import highest
from tightfit_report._page import page
from tightfit_report._text import text

_FORMAT = 1


@dataclass(frozen=True)
class Report(Figures):
    """One training step. Sizes are bytes. `str(report)` gives tables."""

    @property
    def device_peak(self) -> int:
        """The most that the whole job holds in an iteration, without the allocator's margin."""
        return sum(highest(self.footprint, self.predicted_peak).values())

    def __str__(self) -> str:
        return text(self)

    def to_json(self) -> str:
        return json.dumps({"version": _FORMAT, **asdict(self)}, indent=2)

    def to_html(self, title: str = "tightfit plan", subtitle: str = "") -> str:
        """Returns a self-contained web page. Raises `ImportError` without the `html` extra."""
        return page(self, title, subtitle)
