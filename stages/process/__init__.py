"""The process that a stage runs in: how it starts, and its line to the pipeline."""
