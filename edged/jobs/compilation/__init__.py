"""The parts of the compile job."""
