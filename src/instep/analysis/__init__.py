"""Pure functions from records to findings. Nothing here imports torch."""
