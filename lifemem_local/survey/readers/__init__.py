"""Reads each file format into columns."""
