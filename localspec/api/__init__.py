"""`load` and `Model`, and the loader that puts an engine together from model files.

May import: backend, chat, contracts, data, drafters, engine, hub, speculation, system, errors.
"""
