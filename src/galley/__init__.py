"""Galley: an OpenAI-compatible gateway over embedded vLLM. Its Python modules are internal."""

__version__ = "0.1.0"
