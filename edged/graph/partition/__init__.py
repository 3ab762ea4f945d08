"""From one graph to the segments of a plan. Nothing here calls TensorRT."""
