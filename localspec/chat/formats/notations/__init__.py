"""A file for each way to write a call's arguments. Each is a `Notation`."""
