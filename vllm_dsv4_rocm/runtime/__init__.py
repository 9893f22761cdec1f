"""Choose each op's backend at start-up, and hold the result for the layers."""
