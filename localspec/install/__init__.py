"""Puts the llama.cpp that suits this machine into a Python environment: `python -m localspec.install`.

A checkout's set-up runs it before anything is installed. So it needs only the standard library, and its own modules
import each other relatively.

May import: nothing.
"""
