"""Where this user's cache is."""

import os
from pathlib import Path


def default_folder() -> Path:
    if chosen := os.environ.get("MODELKILN_CACHE"):
        return Path(chosen).expanduser().absolute()
    import platformdirs  # a run with nothing to do never gets here

    return platformdirs.user_cache_path("modelkiln")
