"""What is particular to DeepSeek-V4 in a checkpoint."""
