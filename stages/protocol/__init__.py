"""All that the pipeline and the stages tell each other. It needs only the standard library."""
