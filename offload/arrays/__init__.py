"""The array front end: `copy` and its relatives, for NumPy's arrays, ours and other libraries'."""
