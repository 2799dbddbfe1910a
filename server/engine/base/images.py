class TakesArrays:
    """Marks the info of a multimodal processor that takes a picture as an array, with no copy."""
