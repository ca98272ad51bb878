"""Catalogs of releases. `publish` runs choosing, laying_out and sending in turn, and `catalog` runs indexing.

What a fork's downloader wants is in stages/forks/<fork>/catalog.py.
"""
