"""Tells the operator which part of the start the engine is in."""
