"""`python -m modelkiln` is `modelkiln`."""

import sys

from modelkiln import main

sys.exit(main())
