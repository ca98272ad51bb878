"""A folder for each fork, with all that we know of it.

A file `export_<format>.py` in it is an export format, and sets FORMAT to a subclass of `Export`. A `catalog.py`
describes the fork's downloader, as `catalog_format.py` says. The pipeline imports these files, so what is not
in the standard library must be imported inside a method.
"""
