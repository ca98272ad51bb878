"""compare.html: one file that holds its videos, its numbers and its scripts."""
