"""Does the work: a file or a folder for each stage, with a `run(params, context)` for each kind of step."""
