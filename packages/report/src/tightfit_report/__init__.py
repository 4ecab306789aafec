"""Plans as tables, JSON and a web page."""

from tightfit_report._explain import GraphReport, explain
from tightfit_report._footprint import Footprint
from tightfit_report._report import Report
from tightfit_report._units import format_size

__all__ = ["Footprint", "GraphReport", "Report", "explain", "format_size"]
