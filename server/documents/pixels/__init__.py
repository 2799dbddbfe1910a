"""What a page's pixels say: which way is up, where the ink is, and where to cut."""
