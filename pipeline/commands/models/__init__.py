"""`modelkiln models`: the flags of StarPilot's `./models`, over the same steps as any other build."""
