"""A target's releases on one page, and as a Markdown table."""
