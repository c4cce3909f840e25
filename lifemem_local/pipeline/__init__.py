"""Runs a study: plan, mask, fit, predict, store, score and report."""
