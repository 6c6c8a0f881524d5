"""The checks of scripts/check-platform, a module for each. Each has `check(tests)`, `SHOWN` and `NOT_SHOWN`."""
