"""Is the IR the model that it was converted from? The original is a PyTorch module, or its saved outputs."""
