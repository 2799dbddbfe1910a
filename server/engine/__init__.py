"""Starts and calls vLLM. No other package imports it."""
