"""Does the work: a file or a folder for each stage, with a `run(request)` for each kind of step. Never imports doit."""
