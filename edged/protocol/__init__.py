"""The frame protocol between a client and the runner. docs/protocol.md is its specification."""
