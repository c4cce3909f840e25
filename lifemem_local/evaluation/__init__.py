"""Metrics, bootstrap intervals and trust checks, computed from stored predictions."""
