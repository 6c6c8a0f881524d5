"""How a model writes its thinking, its answer and its calls.

A `Format` (description.py) says so. It is learnt from the chat template (learning.py) and, where a template does not
show it, corrected by a file in families/. The parser, the grammar and the history's calls all come from it.
"""
