"""Looks into a released unit for the report. It is no part of a build."""
