"""`modelkiln infer`: pictures through a release."""
