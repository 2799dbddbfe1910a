"""KeyPool compression: runs of index keys are merged and written to the paged cache."""
