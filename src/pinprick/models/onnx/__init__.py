"""The adapter for ONNX graphs, executed by ONNX Runtime or OpenVINO."""
