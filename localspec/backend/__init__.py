"""Runs models on llama.cpp, and plans their memory. It checks files and batches first, as llama.cpp aborts on bad ones.

May import: contracts, data, errors, install, kernels, system.
"""
