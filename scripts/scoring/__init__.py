"""The parts of `scripts/scoreboard`."""
