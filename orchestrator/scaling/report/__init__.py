"""One HTML page about a sweep or a table, which needs no network, and its figures as files."""

from orchestrator.scaling.report.page import Report, report

__all__ = ["Report", "report"]
