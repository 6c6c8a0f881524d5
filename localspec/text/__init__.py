"""Private. Between tokens and text: chat templates, stops, grammars, tool calls and thinking."""
