"""Attention over a grid of image patches with a decomposed relative-position bias."""
