"""Private. The round and its parts, on NumPy alone: no llama.cpp and no I/O."""
