"""The sources of draft tokens, a file for each.

May import: contracts, data, speculation.
"""
