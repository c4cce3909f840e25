"""`lifemem-plus`: shared-basis adapters and the memory vote."""
