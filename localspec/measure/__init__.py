"""The measurements behind `bench`, `audit` and `pair`, and their reports.

May import: contracts, data, engine, hub, speculation, system, errors.
"""
