"""Stream-K: workgroups share the trips of a grid's sum loops, and a second kernel adds up the tiles that were cut."""
