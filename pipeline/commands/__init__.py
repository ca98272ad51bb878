"""The commands that are not tasks. Each module has a `main(arguments)` that returns the exit status."""
