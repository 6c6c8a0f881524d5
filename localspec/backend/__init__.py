"""Private. Everything that talks to llama.cpp. Importing `native`, or a module that uses it, loads the library."""
