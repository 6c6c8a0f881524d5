"""Options, requests and results as plain, checked data, which can cross between processes.

May import: errors.
"""
