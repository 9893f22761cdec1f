"""The released checkpoint format: its config, its tensors, and a tiny example."""
