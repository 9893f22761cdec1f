"""Experts spread over data-parallel ranks, behind vLLM's own dispatch and combine."""
