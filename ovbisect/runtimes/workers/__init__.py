"""What runs inside worker processes. The parent never imports this package."""
