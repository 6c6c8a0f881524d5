"""A file for each wire protocol: from its bodies to requests, and from events to its answers."""
