"""A residual sum and its layer norm, in one pass."""
