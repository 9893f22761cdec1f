"""The operator's tools, which `cli` exposes. The model imports none of them."""
