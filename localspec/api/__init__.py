"""`load` and `Model`, and the loader that puts an engine together from model files.

May import: backend, chat, contracts, data, drafters, engine, errors, hub, speculation, system.
"""
