"""Ways to turn a history into answers."""
