"""Drafts a study file and a codebook for `init`."""
