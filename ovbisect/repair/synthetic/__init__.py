"""Copies of a reproducer in which made-up values stand for the user's weights and inputs."""
