"""Pure geometry: layouts, the blocks that place them in memory, the normal form, chunks and overlap."""
