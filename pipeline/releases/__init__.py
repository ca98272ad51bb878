"""What is done with finished releases. No pickle is loaded here."""
