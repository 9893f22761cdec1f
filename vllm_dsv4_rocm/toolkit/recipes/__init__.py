"""Named deployments, and the `vllm serve` command that each one stands for."""
