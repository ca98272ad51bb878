"""Real drives: reading them, running a model's units through them, and judging what came out."""
