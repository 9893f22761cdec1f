"""Judge a model's output: its scores against transformers, and retrieval from long prompts."""
