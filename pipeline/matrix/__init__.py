"""Tries a tinygrad: builds a few small models with it, from empty caches, and runs them as a fork would."""
