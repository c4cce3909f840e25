"""The paper's methods, which put a profile and retrieved events in the prompt."""
