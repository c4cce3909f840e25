"""Assembles columns into a `Panel`: layout, waves, codes and questions."""
