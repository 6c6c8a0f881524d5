"""Turns a request into a prompt and a grammar, and a reply's text into thinking, answer and tool calls.

Start at prompter.py. formats/ says how a model writes a reply, and grammars/ holds it to one.

May import: contracts, data, errors.
"""
