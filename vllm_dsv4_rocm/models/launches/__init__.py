"""What a deployment launches: one list for the self-check, warm-up, `doctor` and compile gate."""
