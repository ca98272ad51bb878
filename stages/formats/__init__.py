"""Forks' formats. Each file here is one, under the file's name, and sets FORMAT to a subclass of `Export`.

The pipeline imports these files: what is not in the standard library must be imported inside a method.
"""
