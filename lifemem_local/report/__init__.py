"""Renders the scores and trust checks of a run as an HTML page and as chart files."""
