"""`doit` in this checkout is the same program as `modelkiln`."""

from pipeline.tasks.handover import hand_over

hand_over()
