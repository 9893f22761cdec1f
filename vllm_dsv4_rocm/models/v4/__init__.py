"""DeepSeek-V4: the layers that only it has, and its three model classes."""
