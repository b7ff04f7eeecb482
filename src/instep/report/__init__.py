"""Findings, the reports that hold them, and the catalogue that explains them."""

from instep.report.model import (
    KINDS,
    SEVERITIES,
    Finding,
    Kind,
    LayerError,
    Location,
    Mark,
    NotChecked,
    Report,
    Severity,
    Track,
)

__all__ = [
    "KINDS",
    "SEVERITIES",
    "Finding",
    "Kind",
    "LayerError",
    "Location",
    "Mark",
    "NotChecked",
    "Report",
    "Severity",
    "Track",
]
