"""The subcommands of `galley`. Each has `add_arguments(parser)` and `run(args)`."""
