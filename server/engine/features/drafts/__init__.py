"""Look-up drafts: the next tokens are guessed from a reference text and the request's own tokens.

The model verifies every guess, so a reference changes only the speed.
"""
