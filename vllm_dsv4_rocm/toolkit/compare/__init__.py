"""`dsv4-rocm compare`: this plugin's server and stock vLLM's, on the same conversations."""
