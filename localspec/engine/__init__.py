"""The decode loop: the scheduler, the step, the prompt cache, and the events that a step gives out.

May import: chat, contracts, data, errors, speculation.
"""
