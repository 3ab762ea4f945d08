"""The checks of `edgectl doctor`. They read files under a root folder, and change nothing."""
