"""The HTTP server, and the engine processes that it starts and watches.

May import: api, backend, contracts, data, engine, errors, hub, speculation, system.
"""
