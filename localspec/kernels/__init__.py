"""Private. The C++ kernels in src/, and the code that loads, checks and chooses them."""
