"""Scales a large Transformers model down as the script builds it."""
