"""Whether a deployment starts and fits its GPUs, from the model's config alone."""
