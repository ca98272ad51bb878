"""Everything in the build that depends on tinygrad's internals."""
