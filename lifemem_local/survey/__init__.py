"""Reads survey files into a `Panel`."""
