"""Private. The HTTP server, and the child process that runs the engine for it."""
