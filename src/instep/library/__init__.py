"""The library that training scripts import. It knows nothing of diagnostics."""
