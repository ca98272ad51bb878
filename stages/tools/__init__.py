"""What the pipeline has a child process find out or do, outside any step."""
