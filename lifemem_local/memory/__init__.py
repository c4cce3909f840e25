"""The paper's structured memory (embeddings and time-decayed retrieval), and the NLI scorer."""
