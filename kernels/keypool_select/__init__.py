"""The pooled indexer: each query's best pools, as token indices."""
