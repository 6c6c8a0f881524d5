"""The measurements behind `bench`, `audit` and `pair`, and their reports.

May import: contracts, data, drafters, engine, errors, hub, speculation, system.
"""
