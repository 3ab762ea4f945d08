"""The runner and the backends that it executes."""
