"""The twin: a model's architecture with made-up weights, under which no channel is off."""
