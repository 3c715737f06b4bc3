"""Where rows come from: ordered lists of blocks that open on their own."""
