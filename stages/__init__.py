"""Does the work: one module per stage, each with a `run(request)`. Never imports doit."""
