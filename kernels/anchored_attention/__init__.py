"""Paged attention over the whole prompt and the last W tokens."""
