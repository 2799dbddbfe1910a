"""The page at `/` and the API's docs at `/docs`: static files, and Markdown for them."""
