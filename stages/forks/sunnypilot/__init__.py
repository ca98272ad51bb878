"""sunnypilot: the file of a model that a car downloads, and the catalog that lists it."""
