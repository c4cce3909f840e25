"""The `lifemem` command: thin subcommands over `Study`."""
