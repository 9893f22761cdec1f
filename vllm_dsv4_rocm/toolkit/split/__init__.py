"""Prefill and decode on separate servers, behind vLLM's router."""
