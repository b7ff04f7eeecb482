"""`instep doctor`: does this installation repeat itself? It runs nothing of the user's."""

from instep.doctor.examination import devices, examine

__all__ = ["devices", "examine"]
