"""The parts of the verify job."""
