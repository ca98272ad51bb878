"""What the compiled units are held against. Nothing here shares logic with what it checks."""
