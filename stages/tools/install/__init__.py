"""Puts an export among the other files of a fork, on the machine where they are, and takes it back."""
