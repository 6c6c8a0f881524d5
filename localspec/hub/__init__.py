"""Private. Turns a model's name into a file: the catalog, downloads and conversion."""
