"""Methods fitted to visible answers, with no language model."""
