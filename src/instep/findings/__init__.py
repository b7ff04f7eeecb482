"""Findings, the reports that hold them, and the catalogue that explains them."""

from instep.findings.model import KINDS, Finding, Kind, Location, NotChecked, Report

__all__ = ["KINDS", "Finding", "Kind", "Location", "NotChecked", "Report"]
