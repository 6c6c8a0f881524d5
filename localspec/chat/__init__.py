"""Turns a request into a prompt and a grammar, and a reply's text into thinking, answer and tool calls.

May import: contracts, data, errors.
"""
