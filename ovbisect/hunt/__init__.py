"""The method: observe, tap or bisect, replay, judge, shrink, explain."""
