"""The HTTP server, and the engine process that it starts and watches.

May import: api, data, engine, hub, system, errors.
"""
