"""What stands between a client and the engine. `stack.Guards` is the way in."""
