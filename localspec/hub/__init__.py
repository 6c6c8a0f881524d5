"""Finds, names, downloads, converts and pairs models.

May import: backend, data, errors, kernels, system.
"""
