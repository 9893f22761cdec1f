"""What a deployment may ask for. `serve` and the model apply the same rules."""
