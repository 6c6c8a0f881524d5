"""The C++ CPU kernels in src/, and the code that loads, checks and chooses them.

May import: data, errors, system.
"""
