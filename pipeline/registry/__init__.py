"""Reads models.yaml: the text, its schema, and what its entries stand for."""
