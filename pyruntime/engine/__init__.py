"""TensorRT: the runtime for any engine, ONNX builds, and the networks behind `linear`."""
