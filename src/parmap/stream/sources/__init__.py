"""Where rows come from: ordered lists of blocks that open on their own."""

from parmap.released_names import provide_old_modules

provide_old_modules(__name__)
