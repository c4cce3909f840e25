"""Types, errors, hashing and file helpers that every layer uses."""
