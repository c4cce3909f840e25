"""Converts answers to English statements."""
