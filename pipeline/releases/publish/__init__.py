"""Catalogs of releases. `catalog` runs indexing, and `verify URL` runs downloading.

`publish` runs choosing, and then a transaction: laying_out, the checks in loadable and baseline, and sending.
What a fork's downloader wants is in stages/forks/<fork>/catalog.py.
"""
