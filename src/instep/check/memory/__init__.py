"""Ends a launch, with an estimate and advice, before it runs the machine out of memory."""
