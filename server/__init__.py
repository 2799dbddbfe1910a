"""The gateway: command line, HTTP API, guards and the engine adapter."""
