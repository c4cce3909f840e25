"""The run directory and its SQLite database. All SQL is in this package."""
