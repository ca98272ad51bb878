"""What a release's files hold, and how they are written and read."""
