"""Private. Where guesses come from, and how they are combined into a draft."""
