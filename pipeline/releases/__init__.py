"""Compares, reports on, verifies and publishes finished releases. No pickle is loaded here."""
