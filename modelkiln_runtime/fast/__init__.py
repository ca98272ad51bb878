"""All that needs tinygrad's private names: faster ways to run, and a few features. A fork may leave this folder out."""
