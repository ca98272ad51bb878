"""Programs that `modelkiln matrix` runs with a tinygrad on the path, as its user would run their own."""
