"""The HTTP server, and the engine process that it starts and watches.

May import: api, backend, data, engine, errors, hub, speculation, system.
"""
