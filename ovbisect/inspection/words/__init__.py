"""What each inspection says, as blocks of a report."""
