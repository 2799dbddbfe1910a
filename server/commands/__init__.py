"""The subcommands of `galley`, one module each."""
