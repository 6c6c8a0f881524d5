"""Private. A file for each wire format. They only translate: a body to `Request`s, and `Event`s to an answer."""
