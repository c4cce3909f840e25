"""Base models and encoders: download, validation, conversion to and from GGUF, and costs."""
