"""The parts of a decoder layer. Parameter and cache names equal those of vLLM's own port."""
