"""Watches a running job."""
