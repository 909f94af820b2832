"""What converting an item means: number formats, the casting rules, and the arithmetic."""
