"""Writes results, polls and adapters in other programs' formats."""
