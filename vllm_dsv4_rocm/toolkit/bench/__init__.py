"""Benchmarks of every op and of the engine, beside vLLM's ROCm path and the hardware's floor."""
