"""The serving process: a thread for each connection, and a queue for each model."""
