"""Real drives: their videos and logs, read frame by frame. `recording` is the way in."""
