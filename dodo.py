"""`doit` in this checkout is the same program as `modelkiln`."""

from modelkiln import hand_over

hand_over()
