"""Work on ONNX graphs: reading, repair, partition, precision."""
