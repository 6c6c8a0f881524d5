"""Private. Between tokens and text: chat templates and stop strings."""
