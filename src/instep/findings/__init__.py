"""Findings, the reports that hold them, and the catalogue that explains them."""

from instep.findings.model import KINDS, Finding, Kind, LayerError, Location, Mark, NotChecked, Report, Track

__all__ = ["KINDS", "Finding", "Kind", "LayerError", "Location", "Mark", "NotChecked", "Report", "Track"]
