"""Python imports this as it starts, so every child of a daemon gets the simulated device before the product runs."""

from tests.simulator.hooks import install_in_child

install_in_child()
