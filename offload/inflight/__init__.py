"""Work that outlives its call: holding its operands, and hearing of its failures."""
