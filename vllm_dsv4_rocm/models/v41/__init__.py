"""What is particular to DeepSeek-V4.1 in the model."""
