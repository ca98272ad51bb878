"""`modelkiln infer`: footage through releases.

`replay.py` runs one model, here or on a device, and `show.py` makes the files, figures and page from what all gave.
"""
