"""This folder goes on the program's PYTHONPATH. Its files run in any Python, and import nothing of ovbisect."""
