"""The interfaces between the engine and what it runs on: a backend, a tokenizer and a grammar.

May import: nothing.
"""
