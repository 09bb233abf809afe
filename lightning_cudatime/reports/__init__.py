"""What people look at: the table, the page, the timeline and the comparison."""
