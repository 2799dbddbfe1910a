"""Checks a model's reading of a PDF's page against what the file itself says."""
