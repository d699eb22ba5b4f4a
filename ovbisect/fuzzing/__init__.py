"""`ovbisect fuzz`: generate small models, screen them on a device, and hunt each distinct fault once."""
