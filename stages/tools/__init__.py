"""What the pipeline has a child process find out or do, outside any step. Each writes JSON to its output `found`."""
