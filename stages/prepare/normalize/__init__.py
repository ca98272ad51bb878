"""Restates a valid graph in the terms that every tinygrad reads rightly, whatever the target.

It works on the graph alone: large weights stay on disk, and no rule looks at their values.
"""
