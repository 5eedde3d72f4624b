"""Sinks for TensorBoard, MLflow and Weights & Biases."""
