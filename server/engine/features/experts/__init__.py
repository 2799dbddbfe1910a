"""Tile sizes for vLLM's expert kernel, tuned by benchmarks/experts.py."""
