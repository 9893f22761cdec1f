"""The classes in vLLM's registry: the target model and its two kinds of draft."""
