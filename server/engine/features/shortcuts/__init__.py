"""Spares the scheduler work that changes nothing for a request that only decodes."""
