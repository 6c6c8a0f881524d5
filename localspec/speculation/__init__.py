"""Speculative decoding itself: sampling, draft trees, the planner and verification. NumPy only, with no I/O.

May import: contracts, data, errors.
"""
