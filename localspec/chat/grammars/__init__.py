"""From GBNF, JSON Schemas and tools' schemas to Lark, and from Lark to a mask of tokens, through llguidance."""
