"""Proofs that ranks disagree, and the search for the line at fault."""
