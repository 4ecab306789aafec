"""Plans as tables, JSON and a web page."""

from tightfit_remat import Footprint, format_size
from tightfit_report._chain import LinkReport
from tightfit_report._explain import GraphReport, explain
from tightfit_report._report import Report

__all__ = ["Footprint", "GraphReport", "LinkReport", "Report", "explain", "format_size"]
