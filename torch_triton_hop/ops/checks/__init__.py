"""What a graph without guards checks when it runs, as an exported one does."""
