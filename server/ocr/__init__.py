"""Documents to pages, and model output to blocks and Markdown."""
