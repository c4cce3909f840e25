"""Runs the base model and adapters in a llama.cpp worker process."""
