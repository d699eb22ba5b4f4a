"""The parts of the PyTorch worker. Nothing else imports PyTorch."""
