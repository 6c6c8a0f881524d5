"""The `localspec` command: a file for each subcommand, and what they show in a terminal.

May import: api, backend, data, engine, errors, hub, measure, server, system.
"""
