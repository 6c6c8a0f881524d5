"""Reads and writes files safely, and shows notices in a terminal.

May import: errors.
"""
