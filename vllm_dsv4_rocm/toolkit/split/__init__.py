"""Several servers behind vLLM's router: replicas, or a prefill and a decode side."""
