"""Alters a script so that it runs a few steps of each epoch, and still reaches its end."""
